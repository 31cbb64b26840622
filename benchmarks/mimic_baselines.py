"""The paper's table: accuracy and time per step of ways to weight a noisy batch, on a linear head.

All share one loop, optimiser and schedule, and each gets its best learning rate. For a head, a sample's
gradient is (p − onehot) hᵀ, so every baseline has its closed form too.
"""

import time
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from common import parser, print_header, print_row
from mimic_pools import CPU, Split, uphill
from scipy.optimize import nnls

from dataselect.mimic.batches import Batches, default_batch_size, even_runs, load_stored
from dataselect.mimic.features import Standardiser
from dataselect.mimic.learners import Classifier, linear_head
from dataselect.mimic.reference import fit_classifier
from dataselect.mimic.score import GradMimic, residuals
from dataselect.mimic.settings import MimicSettings
from dataselect.mimic.training import HEAD_RATE, HeadTrainer, Record, Scoring
from dataselect.progress import Silent
from dataselect.stages.mimic_training import CLASSIFIER_TEMPERATURE

NOISES = (0.4, 0.5, 0.6)


class Baseline(HeadTrainer):
    def __init__(self, learner, batches, reference, rate):
        super().__init__(learner, batches, head_rate=rate)
        self.reference = reference

    def _weights(self, batch, features, logits, errors):
        return F.normalize(self.shares(features, errors, batch.targets), p=1, dim=0)[:, None]


class GraNd(Baseline):
    """In proportion to the gradient's norm."""

    def shares(self, features, errors, labels):
        return errors.norm(dim=1) * features.norm(dim=1)


class Agra(Baseline):
    """Keeps the samples whose gradient points the way of a random comparison batch's."""

    def shares(self, features, errors, labels):
        inputs, others = next(self.batches.load([torch.randint(self.batches.count, labels.shape).numpy()]))
        compared = self.learner.features(inputs)
        gram = (errors @ residuals(self.learner.head(compared), others).T) * (features @ compared.T)
        return (gram.sum(1) > 0).float()


class GradMatch(Baseline):
    """Orthogonal matching pursuit: half the batch, weighted so as to give the whole batch's gradient."""

    def shares(self, features, errors, labels):
        gram = ((errors @ errors.T) * (features @ features.T)).double().numpy()
        target, weights, chosen = gram.mean(1), np.zeros(len(gram)), []
        for _ in range(len(gram) // 2):
            lacking = target - gram @ weights
            lacking[chosen] = -np.inf
            chosen.append(lacking.argmax())
            ridged = gram[np.ix_(chosen, chosen)] + 0.5 * np.eye(len(chosen))
            weights[chosen] = nnls(ridged, target[chosen])[0]
        return torch.from_numpy(weights).float()


class RhoLoss(Baseline):
    """The half of the batch whose loss is furthest above the reference's."""

    def shares(self, features, errors, labels):
        own = -(1 + errors.gather(1, labels[:, None])[:, 0]).clamp(min=1e-12).log()
        reducible = own - F.cross_entropy(self.reference(features), labels, reduction="none")
        return (reducible > reducible.median()).float()


def plain(learner, batches, reference, rate):
    return HeadTrainer(learner, batches, head_rate=rate)


def grad_mimic(learner, batches, reference, rate):
    mimic = GradMimic(learner.head, reference, "", CLASSIFIER_TEMPERATURE)
    return HeadTrainer(learner, batches, Scoring(mimic, Record.empty(batches)), rate)


METHODS = {
    "plain SGD": plain,
    "GraNd": GraNd,
    "AGRA": Agra,
    "Grad-Match": GradMatch,
    "Rho-Loss": RhoLoss,
    "Grad-Mimic": grad_mimic,
}


def measure(method, split, test, reference, standardiser, noise, step, seed):
    """Test accuracy, and milliseconds per step, at the learning rate that is `step` doublings from ours."""
    torch.manual_seed(seed)
    count, load = len(split.vectors), load_stored(split.vectors, split.labels(noise, seed), CPU)
    batches = Batches(even_runs(count), load, default_batch_size(count, 32), MimicSettings.epochs, seed)
    learner = Classifier(standardiser, linear_head(torch.zeros_like(reference.weight)))
    trainer, started = method(learner, batches, reference, HEAD_RATE * 2**step), time.process_time()
    trainer.run()
    milliseconds = 1000 * (time.process_time() - started) / batches.steps
    predicted = learner.outputs(torch.tensor(test.vectors)).argmax(1).numpy()
    return 100 * np.mean(predicted == test.column("label")), milliseconds


def accuracy(run, seeds):
    """The learning rate is the best for 50 % noise on the first seed."""
    step = uphill(lambda step: run(0.5, step, 0)[0])
    found = ([run(noise, step, seed)[0] for seed in range(seeds)] for noise in NOISES)
    return *map(np.mean, found), f"{HEAD_RATE * 2**step:g}"


def speed(run, seeds):
    return (f"{min(run(0.5, 0, seed)[1] for seed in range(seeds)):.2f}",)


def main(options):
    titles = ["ms per step"] if options.speed else [*(f"{noise:.0%} noise" for noise in NOISES), "rate"]
    print_header("set", "method", *titles)
    for name in options.sets:
        split, test = (Split(options.data, options.work, name, part) for part in ("train", "test"))
        standardiser, truth = Standardiser.fit(split.vectors, CPU), split.column("label")
        reference = fit_classifier(split.vectors, truth, truth.max() + 1, standardiser, 0, Silent())
        for title, method in METHODS.items():
            run = cache(partial(measure, method, split, test, reference, standardiser))
            print_row(name, title, *(speed if options.speed else accuracy)(run, options.seeds))


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("sets", nargs="*", default=["cub", "caltech", "cifar10n"])
    arguments.add_argument("--speed", action="store_true", help="time a step, and tune nothing")
    torch.set_num_threads(1)
    main(arguments.parse_args())
