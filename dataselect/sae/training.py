"""Training an SAE on a sample of patch tokens, from the split to the metrics."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from dataselect.arrays import Checkpoint
from dataselect.devices import fast_dtype, torch_threads
from dataselect.errors import DataselectError
from dataselect.progress import Progress
from dataselect.sae.batches import Batches, hold_out, read_tokens
from dataselect.sae.codes import select
from dataselect.sae.gradients import Weights
from dataselect.sae.metrics import measure
from dataselect.sae.model import Sae, Scaler
from dataselect.sae.settings import SaeSettings, plan_training
from dataselect.sae.trainer import Trainer
from dataselect.streams import send
from dataselect.threads import ordered_map

POINT_SHARE = 0.8  # the rest is noise
RIDGE = 0.1  # added to the covariance's diagonal, whose mean is 1
START_TOKENS = 8192
GAIN_TOKENS = 256
READERS = 8  # threads that gather the next batches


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
        scaler, weights = start(batches, settings, schedule.latents, rng)
        trainer = Trainer(settings, schedule, scaler.to(device), weights.to(device), workers)
        run(trainer, batches, checkpoint, progress)
        sae = trainer.sae()
        metrics = measure(sae, tokens, held_out, trained, workers)
    sizes = {"latents": schedule.latents, "batch": schedule.batch, "steps": schedule.steps}
    return sae, {**metrics, **sizes, "held_out_images": len(held_out)}


def start(
    batches: Batches, settings: SaeSettings, latents: int, rng: np.random.Generator
) -> tuple[Scaler, Weights]:
    steps = math.ceil(max(START_TOKENS, latents) / batches.size)
    sample = read_tokens(batches.tokens, np.concatenate([batches.positions(step) for step in range(steps)]))
    scaler = Scaler.fit(sample)
    return scaler, initial_weights(scaler.apply(sample), settings, latents, rng)


def initial_weights(x: Tensor, settings: SaeSettings, latents: int, rng: np.random.Generator) -> Weights:
    """Each decoder row starts near one of the tokens `x`; its encoder row is that direction, whitened.

    Without whitening, the latents that lie along the main axes win every token, and the others die early.
    """
    noise = torch.from_numpy(rng.standard_normal((latents, x.shape[1]), np.float32))
    decoder = normalize(POINT_SHARE * normalize(x[-latents:]) + (1 - POINT_SHARE) * normalize(noise))
    covariance = x.T @ x / len(x) + RIDGE * torch.eye(x.shape[1])
    encoder = normalize(decoder @ torch.linalg.inv(covariance))
    gain, cut = fit_gain(x[:GAIN_TOKENS], encoder, decoder, settings)
    return Weights(gain * encoder, torch.full((latents,), -gain * cut), decoder)


def fit_gain(x: Tensor, encoder: Tensor, decoder: Tensor, settings: SaeSettings) -> tuple[float, float]:
    """The factor on the scores that decodes `x` best, and for ReLU the cut that leaves k of them a token."""
    scores, limit, cut = x @ encoder.T, settings.k, 0.0
    if settings.kind == "relu":
        limit, cut = len(encoder), max(float(scores.flatten().topk(settings.k * len(x)).values[-1]), 0)
    decoded = select((scores - cut).to(fast_dtype(x.device)), limit).times(decoder)
    gain = float((decoded * x).sum() / decoded.square().sum())
    return gain if gain > 0 else 1.0, cut


def run(trainer: Trainer, batches: Batches, checkpoint: Checkpoint, progress: Progress) -> None:
    if (state := checkpoint.load()) is not None:
        trainer.restore(state)
    steps = range(trainer.step, trainer.schedule.steps)

    def read(positions: np.ndarray) -> Tensor:
        return send(read_tokens(batches.tokens, positions), trainer.device)

    with progress.task("train-sae", len(steps) * batches.size, "tokens") as advance:
        for tokens in ordered_map(read, map(batches.positions, steps), min(trainer.crew.workers, READERS)):
            trainer.advance(tokens)
            advance(batches.size)
            checkpoint.offer(trainer.state)
