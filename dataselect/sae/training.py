"""Training an SAE on a sample of patch tokens, from the split to the metrics."""

import numpy as np
import torch
from torch import Tensor

from dataselect.arrays import Checkpoint
from dataselect.devices import torch_threads
from dataselect.errors import DataselectError
from dataselect.progress import Progress
from dataselect.sae.batches import Batches, hold_out, read_tokens
from dataselect.sae.metrics import measure
from dataselect.sae.model import Sae, Scaler
from dataselect.sae.settings import SaeSettings, Schedule, plan_training
from dataselect.sae.trainer import Trainer, initial_weights

SCALER_TOKENS = 16_384
GAIN_TOKENS = 256


def train_sae(
    tokens: np.ndarray,
    settings: SaeSettings,
    device: torch.device,
    workers: int,
    checkpoint: Checkpoint,
    progress: Progress,
) -> tuple[Sae, dict[str, float]]:
    """Train on `tokens`, the int16 bits of bf16 [images, patches, width], which are never copied whole.

    Returns the SAE, and its metrics on held-out images together with the sizes that were chosen.
    """
    if tokens.size == 0:
        raise DataselectError("There are no images to train an SAE on; check SOURCE.")
    tokens, rng = np.asarray(tokens), np.random.default_rng(settings.seed)
    schedule = plan_training(settings, tokens.shape[0] * tokens.shape[1])
    trained, held_out = hold_out(len(tokens), rng)
    batches = Batches(tokens, trained, schedule.batch, settings.seed)
    with torch_threads(1), torch.no_grad():
        trainer = start(first_tokens(batches, schedule).to(device), settings, schedule, workers, rng)
        run(trainer, batches, checkpoint, progress)
        sae = trainer.sae()
        metrics = measure(sae, tokens, held_out, trained, workers)
    sizes = {"latents": schedule.latents, "batch": schedule.batch, "steps": schedule.steps}
    return sae, {**metrics, **sizes, "held_out_images": len(held_out)}


def first_tokens(batches: Batches, schedule: Schedule) -> Tensor:
    steps = -(-max(SCALER_TOKENS, schedule.latents + GAIN_TOKENS) // schedule.batch)
    return read_tokens(batches.tokens, np.concatenate([batches.positions(step) for step in range(steps)]))


def start(
    sample: Tensor, settings: SaeSettings, schedule: Schedule, workers: int, rng: np.random.Generator
) -> Trainer:
    scaler = Scaler.fit(sample)
    points, others = scaler.apply(sample[-schedule.latents :]), scaler.apply(sample[:GAIN_TOKENS])
    return Trainer(settings, schedule, scaler, initial_weights(points, others, settings, rng), workers)


def run(trainer: Trainer, batches: Batches, checkpoint: Checkpoint, progress: Progress) -> None:
    if (state := checkpoint.load()) is not None:
        trainer.restore(state)
    steps = range(trainer.step, trainer.schedule.steps)
    with progress.task("Training the SAE", len(steps) * batches.size, "tokens") as advance:
        for step in steps:
            trainer.advance(read_tokens(batches.tokens, batches.positions(step)))
            advance(batches.size)
            checkpoint.offer(trainer.state)
