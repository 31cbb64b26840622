"""The time of a mimic step over that of a plain one, beside the same score by vmap(grad).

A plain step is an ordinary one, by autograd with fused AdamW. For a head, `mimic-train` writes the gradient
out by hand, so its step is also set against a plain step written in the same way.
The kinds take turns, and each figure is a median of CPU time on one thread.
"""

import argparse
import copy
import time

import numpy as np
import torch
from common import print_header, print_row
from torch.func import functional_call, grad, vmap

from dataselect.mimic.batches import Batch, Batches
from dataselect.mimic.features import Standardiser
from dataselect.mimic.learners import Classifier, linear_head
from dataselect.mimic.score import GradMimic, batch_weights
from dataselect.mimic.training import Record, Scoring, Trainer, trainer_for

BATCH = 32


class PerSample(Trainer):
    """Forms every sample's gradient of the layer."""

    def __init__(self, learner, batches, reference, layer):
        super().__init__(learner, batches, network_rate=1e-5)
        self.reference = {
            name: value for name, value in reference.state_dict().items() if name.startswith(f"{layer}.")
        }

    def _loss(self, batch):
        theta = {name: self.learner.get_parameter(name).detach() for name in self.reference}

        def loss(values, inputs, label):
            return functional_call(self.learner, values, (inputs[None], label[None]))[0]

        with torch.no_grad():
            gradients = vmap(grad(loss), in_dims=(None, 0, 0))(theta, batch.inputs, batch.targets)
        v = {name: (self.reference[name] - theta[name]).flatten() for name in theta}
        scores = -sum(gradients[name].flatten(1) @ v[name] for name in v) / torch.cat(list(v.values())).norm()
        return self.learner(batch.inputs, batch.targets) @ batch_weights(scores, 1.0)


def classifier(width, classes, network=None):
    parts = () if network is None else (network, network.forward)  # float32: vmap(grad) fails under autocast
    return Classifier(Standardiser(width), linear_head(0.01 * torch.randn(classes, width)), *parts)


def compare(title, learner, layer, inputs, rounds, burst):
    reference = copy.deepcopy(learner)
    for parameter in reference.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter)
    batches = Batches(np.array([0, BATCH]), None, BATCH, rounds * burst + burst, 0)
    batch = Batch(0, np.arange(BATCH), inputs, torch.randint(learner.head.out_features, (BATCH,)))
    scoring = Scoring(GradMimic(learner, reference, layer, 1.0), Record.empty(batches))
    own = trainer_for(learner)
    kinds = [(Trainer, None), (own, scoring), (own, None), (Trainer, scoring)]
    trainers = [
        kind(learner, batches, each, network_rate=1e-5) for kind, each in kinds[: 2 if own is Trainer else 4]
    ]
    times = medians([*trainers, PerSample(learner, batches, reference, layer)], batch, rounds, burst)
    plain, mimic, own_plain, hooked = times[:2] * 2 if own is Trainer else times[:4]
    ratios = (mimic / plain, mimic / own_plain, hooked / plain, times[-1] / plain)
    print_row(title, f"{1000 * plain:.3g}", *(f"{ratio:.2f}×" for ratio in ratios))


def medians(trainers, batch, rounds, burst):
    """Seconds per step. The first round only warms up."""
    times = np.empty((rounds + 1, len(trainers)))
    for row in times:
        for column, trainer in enumerate(trainers):
            started = time.process_time()
            for _ in range(burst):
                trainer.step(batch)
            row[column] = (time.process_time() - started) / burst
    return np.median(times[1:], axis=0).tolist()


def main():
    import open_clip

    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print_header(
        "scored layer", "plain step, ms", "mimic-train", "over its own plain step", "the hook", "vmap(grad)"
    )
    for classes in (10, 200, 1000):
        compare(f"head, {classes} classes", classifier(512, classes), "head", torch.randn(BATCH, 512), 15, 10)
    tower, pixels = open_clip.create_model("ViT-B-32").visual, torch.randn(BATCH, 3, 224, 224)
    layer = "network.transformer.resblocks.11.mlp.c_proj"
    compare("last MLP layer of ViT-B/32, all trained", classifier(512, 200, tower), layer, pixels, 3, 1)


if __name__ == "__main__":
    main()
