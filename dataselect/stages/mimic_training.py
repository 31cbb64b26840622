"""Stage 1 in the work directory: the learner that the settings describe, in one process or under torchrun."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from torch import nn

from dataselect.devices import torch_threads
from dataselect.errors import UsageError
from dataselect.mimic import ranks
from dataselect.mimic.batches import Batches, default_batch_size, even_runs, load_stored
from dataselect.mimic.features import Standardiser
from dataselect.mimic.learners import Classifier, Learner, Matcher, linear_head
from dataselect.mimic.reference import MATCHER_RATE, Reference, zero_shot_matcher
from dataselect.mimic.score import GradMimic
from dataselect.mimic.settings import HEAD, MimicSettings
from dataselect.mimic.training import HEAD_RATE, Record, Scoring, trainer_for
from dataselect.stages.mimic_reference import Problem
from dataselect.stages.mimic_train import MODEL, SCORES, Training
from dataselect.stages.mimic_weights import to_bytes
from dataselect.work.scratch import Scratch

CLASSIFIER_TEMPERATURE = 0.5
NETWORK_RATES = {"all": 1e-5, "scratch": 5e-4}
LARGEST_NETWORK_BATCH = 256
SMALL_POOL = 50_000  # below this the reference's products are too small to gain from threads


def build_alone(training: Training) -> None:
    run = training.run
    with ranks.alone():
        run.work.build(
            training.result, lambda scratch: _make(training, run.devices()[0], scratch), run.progress
        )


def build_together(training: Training) -> None:
    """The first rank holds the lock and writes. It tells the others when to train and when to leave."""
    run, devices = training.run, training.run.devices()
    device = devices[int(os.environ.get("LOCAL_RANK", 0)) % len(devices)]

    def agree(train: bool) -> bool:
        flag = torch.tensor([int(train)], device=device)
        dist.broadcast(flag, 0)
        return bool(flag)

    def lead(scratch: Scratch) -> dict[str, Any]:
        agree(True)
        return _make(training, device, scratch)

    with _process_group(device):
        if ranks.rank() == 0:
            run.work.build(training.result, lead, run.progress)
            agree(False)
        while ranks.rank() and agree(False):
            _train(training, device, _ReadOnly(run.work.lock_file(training.result).parent))


@contextmanager
def _process_group(device: torch.device) -> Iterator[None]:
    if dist.is_initialized():
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # The first rank may wait long for another run's lock; torchrun itself notices a rank that dies.
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(days=1))
    yield
    dist.destroy_process_group()


class _ReadOnly(Scratch):
    def offer(self, state: Callable[[], Mapping[str, np.ndarray]]) -> None:
        """Every rank resumes from the first one's checkpoint."""


@dataclass(frozen=True)
class _Trained:
    problem: Problem
    reference: Reference
    learner: Learner
    record: Record
    facts: dict[str, Any]


def _make(training: Training, device: torch.device, scratch: Scratch) -> dict[str, Any]:
    trained = _train(training, device, scratch)
    with scratch.file(MODEL) as path:
        model = training.settings.model and training.inputs.model.identity["backbone"]
        path.write_bytes(to_bytes(trained.learner, trained.problem.classes, model))
    with scratch.file(SCORES) as path:
        pq.write_table(_score_table(training, trained), path)
    return {
        **trained.facts,
        "samples": len(trained.reference.right),
        "estimated_noise": 1 - float(trained.reference.right.mean(dtype=np.float64)),
        "mean_score": float(trained.record.scores.mean(dtype=np.float64)),
    }


def _score_table(training: Training, trained: _Trained) -> pa.Table:
    table = training.inputs.samples.table(["shard", "key", "label", "label_name"])
    columns = {name: table[name] for name in table.column_names}
    columns["candidate"] = np.flatnonzero(training.inputs.features.store.usable)
    columns["mimic_score"] = trained.record.scores.mean(0)
    columns["reference_probability"] = trained.reference.right
    for epoch, (scores, weights) in enumerate(
        zip(trained.record.scores, trained.record.weights, strict=True), 1
    ):
        columns |= {f"score_{epoch}": scores, f"weight_{epoch}": weights}
    return pa.table(columns)


def _train(training: Training, device: torch.device, scratch: Scratch) -> _Trained:
    settings, problem = training.settings, Problem(training, device, scratch.allocate)
    small = settings.train == "head" and len(training.inputs.selection) < SMALL_POOL
    with torch_threads(1) if small else nullcontext():
        standardiser, reference = problem.reference()
        assemble = _head_alone if settings.train == "head" else _whole_network
        learner, batches, mimic, layer = assemble(problem, standardiser, reference)
        scoring = Scoring(mimic, Record.empty(batches, scratch.allocate), settings.weighting == "mimic")
        trainer = trainer_for(learner)(learner, batches, scoring, *_rates(settings))
        with training.run.progress.task("train", batches.steps, "steps") as advance:
            trainer.run(scratch, advance)
    facts = {"task": settings.task, "layer": layer, "batch_size": batches.size, "steps": batches.steps}
    return _Trained(problem, reference, learner, scoring.record, facts)


_Assembled = tuple[Learner, Batches, GradMimic, str]


def _head_alone(problem: Problem, standardiser: Standardiser, reference: Reference) -> _Assembled:
    settings, head = problem.training.settings, _first_head(problem, standardiser, reference)
    learner = (Classifier if problem.classes else Matcher)(standardiser, head)
    runs, load = even_runs(len(reference.right)), load_stored(*problem.arrays, problem.device)
    batches = Batches(runs, load, _batch_size(settings, len(reference.right)), settings.epochs, settings.seed)
    return learner, batches, _mimic_head(settings, head, reference), HEAD


def _whole_network(problem: Problem, standardiser: Standardiser, reference: Reference) -> _Assembled:
    from dataselect.stages.mimic_networks import Network, Stream

    inputs, settings, saved = problem.training.inputs, problem.training.settings, problem.saved
    network = Network.load(inputs, problem.device)
    saved_network = saved.network if saved else {}
    by_mlp = not problem.classes and (
        settings.train == "scratch" or (saved_network and saved and saved.weight is None)
    )
    layer = settings.layer or (network.last_mlp_layer() if by_mlp else HEAD)
    head = _first_head(problem, standardiser, reference)
    if layer == HEAD:
        mimic = _mimic_head(settings, head, reference)
    else:  # this copies the pretrained layer before `forget` replaces it
        target = saved_network if saved_network or settings.train == "all" else network.module
        mimic = GradMimic(network.module, target, layer, settings.temperature)
    if settings.train == "scratch":
        network.forget(inputs)
    kind = Classifier if problem.classes else Matcher
    learner = kind(
        standardiser,
        head if problem.classes or layer == HEAD else None,
        network.module,
        *network.encoders[: 1 if problem.classes else 2],
    )
    stream = Stream(inputs, network, problem.classes.ids if problem.classes else None, problem.device)
    return learner, stream.batches(_batch_size(settings, len(reference.right))), mimic, layer


def _first_head(problem: Problem, standardiser: Standardiser, reference: Reference) -> nn.Linear:
    """A classifier starts at zero. A matcher starts at zero-shot, unless that is where it is to arrive."""
    if problem.classes:
        return linear_head(torch.zeros_like(reference.head.weight))
    head = zero_shot_matcher(standardiser)
    if not torch.equal(head.weight, reference.head.weight):
        return head
    generator = torch.Generator().manual_seed(problem.training.settings.seed)
    return linear_head(
        (torch.randn(head.weight.shape, generator=generator) / len(head.weight) ** 0.5).to(problem.device)
    )


def _mimic_head(settings: MimicSettings, head: nn.Linear, reference: Reference) -> GradMimic:
    default = CLASSIFIER_TEMPERATURE if settings.task == "classify" else None
    return GradMimic(head, reference.head, "", settings.temperature or default)


def _batch_size(settings: MimicSettings, count: int) -> int:
    size = default_batch_size(count, 32 if settings.task == "classify" else 128)
    size = settings.batch_size or (size if settings.train == "head" else min(size, LARGEST_NETWORK_BATCH))
    if min(size, count) < 2 * ranks.world_size():
        raise UsageError(
            f"A batch of {min(size, count)} leaves each of {ranks.world_size()} processes under 2 samples; "
            "raise --batch-size or start fewer."
        )
    return size


def _rates(settings: MimicSettings) -> tuple[float, float]:
    """The head's and the network's. `--learning-rate` is the network's where one is trained."""
    near_the_goal = settings.task == "clip" and settings.reference != "zero-shot"
    head = MATCHER_RATE if near_the_goal else HEAD_RATE
    if settings.train == "head":
        return settings.learning_rate or head, 0.0
    return head, settings.learning_rate or NETWORK_RATES[settings.train]
