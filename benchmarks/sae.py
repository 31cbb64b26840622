"""SAE training: its quality and time, beside eai-sparsify and overcomplete, and the cost of concepts.

python benchmarks/sae.py quality|peers|concepts [--pool cub] [--data ../shared/data] [--work DIR]

`peers` needs: pip install eai-sparsify overcomplete 'matplotlib<3.11'
"""

import argparse
import itertools
import time
import timeit
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from sae_peers import PEERS

import dataselect
from dataselect.arrays import NoCheckpoint
from dataselect.backbones import Backbone
from dataselect.devices import torch_threads
from dataselect.model_names import DEFAULT_BACKBONE
from dataselect.progress import Silent, ignore
from dataselect.sae.batches import Batches, hold_out, positions_of, read_tokens
from dataselect.sae.metrics import spread_over
from dataselect.sae.settings import KINDS, SaeSettings
from dataselect.sae.training import train_sae
from dataselect.stages.extract import TokenSample, extract_step
from dataselect.stages.recipe import ExtractSettings
from dataselect.stages.run import open_run
from dataselect.threads import usable_cores

SHOWN = ("l0", "normalised_mse", "dead_share", "unused_share", "cosine", "cknna")
POOLS = {"cub": "cub/train-*.tar", "caltech": "caltech/train-*.parquet"}
EXTRACT = ExtractSettings.parse(DEFAULT_BACKBONE, None)
SHORTER_RUNS = (100, 200, 400)  # steps


def pool_tokens(source, work):
    dataselect.extract(source, work=work)
    with open_run("extract", source, {"work": work}) as run:
        return TokenSample(run, EXTRACT, extract_step(run, EXTRACT).result).tokens(np.zeros)


class Stopwatch(Silent):
    """Wall time, or for one thread CPU time, which other jobs on the machine disturb far less."""

    def __init__(self, threads):
        self.clock = time.process_time if threads == 1 else time.perf_counter
        self.start, self.until_trained = self.clock(), None

    def seconds(self):
        return self.clock() - self.start

    @contextmanager
    def task(self, name, total, unit):
        yield ignore
        self.until_trained = self.seconds()


def timed_training(tokens, settings, threads):
    """The SAE, its metrics and a stopwatch that ran from the start. The kernels are compiled beforehand."""
    cpu = torch.device("cpu")
    train_sae(tokens[:2], SaeSettings(steps=2), cpu, threads, NoCheckpoint(), Silent())
    watch = Stopwatch(threads)
    return *train_sae(tokens, settings, cpu, threads, NoCheckpoint(), watch), watch


def quality(tokens, options):
    for kind, seed in itertools.product(options.kinds, range(options.seeds)):
        _, metrics, watch = timed_training(tokens, SaeSettings(kind, seed=seed), options.threads)
        figures = ", ".join(f"{name} {metrics[name]:.3f}" for name in SHOWN)
        print(f"{kind}, seed {seed}: {figures}, {watch.seconds():.1f} s with the metrics", flush=True)


def normalised_mse(decoded, x):
    return float((decoded.float() - x).square().sum() / (x - x.mean(0)).square().sum())


def learning_curve(peer_class, batches, sae, x, goal, patience, threads):
    """(seconds, normalised MSE on `x`) at times a tenth apart, until `goal` or for `patience` seconds.

    The peer gets our scaling, batches and sizes. Its clock stands still while it is measured.
    """
    torch.manual_seed(0)
    stream = (sae.scaler.apply(read_tokens(batches.tokens, batches.positions(s))) for s in itertools.count())
    peer, curve = peer_class(next(stream), sae.latents, sae.k), [(0.0, np.inf)]
    while curve[-1][0] < patience and curve[-1][1] > goal:
        spent, watch = curve[-1][0], Stopwatch(threads)
        while (seconds := spent + watch.seconds()) < min(max(1.1 * spent, 2), patience):
            peer.step(next(stream))
        with torch.no_grad():
            curve.append((seconds, normalised_mse(torch.cat(peer.reconstruct(x.split(1024))), x)))
    return curve


def peers(tokens, options):
    runs = [
        timed_training(tokens, SaeSettings(steps=steps), options.threads) for steps in (*SHORTER_RUNS, None)
    ]
    sae, patience = runs[-1][0], options.patience * runs[-1][2].until_trained
    trained, held_out = hold_out(len(tokens), np.random.default_rng(0))
    test = read_tokens(tokens, spread_over(positions_of(held_out, tokens.shape[1]), 8192))
    x = sae.scaler.apply(test)
    goals = [normalised_mse(ours.encode(test).times(ours.decoder), x) for ours, _, _ in runs]
    for peer_class, batch in (peer for peer in PEERS if options.peer in (None, peer[0].__name__)):
        batches = Batches(tokens, trained, batch, seed=0)
        with torch_threads(options.threads):
            curve = learning_curve(peer_class, batches, sae, x, goals[-1], patience, options.threads)
        best = min(error for _, error in curve)
        print(f"{peer_class.__name__}, batch {batch}: {best:.3f} at best in {curve[-1][0]:.0f} s")
        for goal, (_, metrics, watch) in zip(goals, runs, strict=True):
            # The peer is credited with the last time at which it had not yet got there.
            theirs = list(itertools.takewhile(lambda point, goal=goal: point[1] > goal, curve))[-1][0]
            ours = watch.until_trained
            ours_in_words = f"ours {ours:.1f} s ({metrics['steps']} steps)"
            print(
                f"  to {goal:.3f}: {ours_in_words}, theirs > {theirs:.1f} s, > {theirs / ours:.1f}×",
                flush=True,
            )


def concepts(tokens, options):
    """CPU time per image on one thread, as each of `encode`'s workers runs. The best of five turns each."""
    sae = timed_training(tokens, SaeSettings(), options.threads)[0]
    backbone = Backbone.load(EXTRACT.model, torch.device("cpu"))
    images = np.random.default_rng(0).integers(256, size=(8, backbone.size, backbone.size, 3), dtype=np.uint8)
    real = torch.from_numpy(tokens[: len(images)]).view(torch.bfloat16)
    jobs = [lambda: backbone.look(images), lambda: sae.concepts(real)]
    with torch_threads(1):
        turns = [[timeit.timeit(job, timer=time.process_time, number=1) for job in jobs] for _ in range(5)]
    look, encode = 1000 * np.min(turns, axis=0) / len(images)
    print(f"backbone {look:.1f} ms, {sae.latents} latents {encode:.2f} ms an image: {encode / look:.1%}")


def main():
    parts = {part.__name__: part for part in (quality, peers, concepts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--work", default="dataselect-work")
    parser.add_argument("--pool", choices=POOLS, default="cub")
    parser.add_argument("--images", type=int, help="use only the pool's first images")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=["topk"])
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer", choices=["Sparsify", "Overcomplete"], help="default: both")
    parser.add_argument("--patience", type=float, default=3, help="a peer's time, in our default runs")
    options = parser.parse_args()
    tokens = pool_tokens(str(options.data / POOLS[options.pool]), options.work)
    for name in options.parts:
        parts[name](tokens[: options.images], options)


if __name__ == "__main__":
    main()
