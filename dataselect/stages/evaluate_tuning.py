"""`evaluate --train all`: fine-tuning the whole image network, with the trainer of `mimic-train`."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from dataselect.backbones import load_tower, normalise
from dataselect.errors import DataselectError
from dataselect.evaluation.probe import Probe
from dataselect.evaluation.retrieval import fit_matcher
from dataselect.evaluation.settings import EPOCHS
from dataselect.evaluation.tuning import Network, default_rate, head_from, random_crops
from dataselect.graph.classes import blocks
from dataselect.mimic import ranks
from dataselect.mimic.batches import Batches, default_batch_size, even_runs
from dataselect.mimic.features import STATISTICS_ROWS, Standardiser, sample_rows
from dataselect.mimic.learners import Classifier, Matcher, linear_head
from dataselect.mimic.training import Trainer
from dataselect.model_names import ModelSpec
from dataselect.stages.evaluate_data import Data
from dataselect.stages.evaluate_results import CAPTIONS
from dataselect.stages.image_batches import decoded_batches, run_length, window_rows
from dataselect.stages.mimic_networks import mixed_precision
from dataselect.work.scratch import Scratch

if TYPE_CHECKING:
    from dataselect.stages.evaluate_models import Trial

SMALLEST_BATCH, LARGEST_BATCH = 32, 256
CLASSIFIER_RATE, MATCHER_RATE = 2e-3, 2e-4  # of the head


def fine_tune(trial: "Trial", scratch: Scratch) -> dict[str, np.ndarray]:
    """The trained network's weights. Captions keep their frozen features, in the probe's shared space."""
    run = trial.pool.split.run
    if len(trial.rows) < 2:
        raise DataselectError("--train all needs two samples or more; give it a larger manifest.")
    network, captions = _start(trial)
    network.to(device := run.devices()[0])
    embed = mixed_precision(network.tower.embed)
    kind, head_rate = (Matcher, MATCHER_RATE) if captions else (Classifier, CLASSIFIER_RATE)
    learner = kind(network.standardiser, network.head, network.body, lambda batch: embed(random_crops(batch)))
    batches = _batches(trial, network, captions, device)
    rate = trial.settings.learning_rate or default_rate(network.body)
    with ranks.alone(), run.progress.task(trial.name, batches.steps, "steps") as advance:
        Trainer(learner, batches, None, head_rate, rate).run(scratch, advance)
    tensors = {name: value.cpu().contiguous().numpy() for name, value in network.state_dict().items()}
    return tensors | (captions.tensors(CAPTIONS) if captions else {})


def _start(trial: "Trial") -> tuple[Network, Probe | None]:
    """A classifier's head starts at zero, and a matcher's at the probe."""
    pool = trial.pool
    some = trial.rows[sample_rows(len(trial.rows), STATISTICS_ROWS)]
    standardiser, captions = Standardiser.fit(pool.images[some], torch.device("cpu")), None
    if pool.labels is None:
        images, captions = fit_matcher(pool.images, pool.targets, trial.rows)
        head = head_from(images, standardiser)
    else:
        head = linear_head(torch.zeros(int(pool.labels.max()) + 1, pool.images.shape[1]))
    return Network(load_tower(pool.split.model), standardiser, head), captions


def _batches(trial: "Trial", network: Network, captions: Probe | None, device: torch.device) -> Batches:
    pool, run, count = trial.pool, trial.pool.split.run, len(trial.rows)
    samples = pool.samples.only(trial.rows)

    def load(window: list[np.ndarray]) -> Iterator[tuple[Tensor, Tensor]]:
        pictures = decoded_batches(samples, window, network.tower.size, run.workers)
        for rows, images in zip(window, pictures, strict=True):
            stored = pool.targets[trial.rows[rows]]
            targets = torch.from_numpy(captions(stored) if captions else stored.astype(np.int64))
            yield normalise(network.tower, torch.from_numpy(images).to(device)), targets.to(device)

    size = min(default_batch_size(count, SMALLEST_BATCH), LARGEST_BATCH)
    runs, epochs = even_runs(count, run_length(run.catalog)), trial.settings.epochs or EPOCHS
    return Batches(runs, load, size, epochs, trial.seed, window_rows(run.catalog))


def load_network(model: ModelSpec, weights: Path) -> Network:
    """In float32 on the CPU, ready to predict."""
    state = {name: value for name, value in load_file(weights).items() if not name.startswith(CAPTIONS)}
    head = linear_head(state["head.weight"])
    network = Network(load_tower(model), Standardiser(head.in_features), head)
    network.load_state_dict(state)
    return network.eval()


@torch.no_grad()
def outputs(weights: Path, test: Data, name: str) -> Iterator[np.ndarray]:
    """The network's outputs for the test images, batch by batch."""
    run, device = test.split.run, test.split.run.devices()[0]
    network = load_network(test.split.model, weights).to(device)
    embed = mixed_precision(network.tower.embed)
    with run.progress.task(f"testing {name}", len(test.samples), "images") as advance:
        for window in blocks(np.arange(len(test.samples)), window_rows(run.catalog)):
            batches = blocks(window, SMALLEST_BATCH)
            for images in decoded_batches(test.samples, batches, network.tower.size, run.workers):
                pixels = normalise(network.tower, torch.from_numpy(images).to(device))
                yield network.head(network.standardiser(embed(pixels))).cpu().numpy()
                advance(len(images))
