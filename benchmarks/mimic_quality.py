"""How well `filter --mimic` finds mistakes, beside cleanlab on the same features.

python benchmarks/mimic_quality.py labels|cost|paper|safety [SET…]
python benchmarks/mimic_quality.py captions
"""

import time
import warnings
from functools import cache

import numpy as np
import torch
from common import parser, print_header, print_row
from mimic_pools import CPU, Split, f1, uphill
from threadpoolctl import threadpool_limits

from dataselect.mimic.features import Standardiser
from dataselect.mimic.settings import IMAGE_MODEL

NOISES = {"cub": (0, 0.1, 0.5), "caltech": (0, 0.1, 0.5), "cifar10n": (0, "aggregate", "worst")}
PENALTY = 10**-2.5  # scikit-learn's C, where the search for the best one starts
PAPER_VOTES = "threshold,kmeans,gmm,topk"


def seconds(function, *arguments):
    started = time.process_time()
    function(*arguments)
    return time.process_time() - started


def cleanlab(vectors, labels, penalty):
    from cleanlab.filter import find_label_issues
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedKFold, cross_val_predict

    features = Standardiser.fit(vectors, CPU)(torch.tensor(vectors)).numpy()
    probe, folds = (
        LogisticRegression(C=penalty, max_iter=300),
        StratifiedKFold(5, shuffle=True, random_state=0),
    )
    with warnings.catch_warnings(action="ignore"):
        return find_label_issues(
            labels, cross_val_predict(probe, features, labels, cv=folds, method="predict_proba"), n_jobs=1
        )


def result(dropped, wrong):
    """F1 for the wrong samples; for a clean pool, the share lost."""
    return f1(dropped, wrong) if wrong.any() else 100 * dropped.mean()


def splits(options, part="train"):
    return [Split(options.data, options.work, name, part, options.model) for name in options.sets]


def tuned(split, labels):
    """cleanlab's best penalty and its verdict, by F1 against the truth: a help that no user has."""
    wrong = labels != split.column("label")
    verdict = cache(lambda step: cleanlab(split.vectors, labels, penalty_at(step)))
    best = uphill(lambda step: f1(verdict(step), wrong))
    return penalty_at(best), verdict(best)


def penalty_at(step):
    return PENALTY * 10 ** (step / 2)


def labels(options):
    print_header("set", "noise", "wrong, %", "estimated, %", "ours", "cleanlab", "its C")
    for split in splits(options):
        for noise in options.noises or NOISES[split.name]:
            compare(split, noise, options.seeds)


def compare(split, noise, seeds):
    """cleanlab is tuned on the first seed. A clean pool has no F1 to tune by."""
    truth, first = split.column("label"), split.labels(noise, 0)
    penalty, verdict = tuned(split, first) if noise else (PENALTY, cleanlab(split.vectors, first, PENALTY))
    rows = []
    for seed in range(seeds):
        given = split.labels(noise, seed)
        estimate, wrong = split.train(given, seed=seed).summary["estimated_noise"], given != truth
        theirs = verdict if (given == first).all() else cleanlab(split.vectors, given, penalty)
        rows.append(
            (100 * wrong.mean(), 100 * estimate, result(split.dropped(), wrong), result(theirs, wrong))
        )
    wrong, estimated, ours, theirs = np.transpose(rows)
    print_row(split.name, str(noise), wrong.mean(), estimated.mean(), ours, theirs, f"{penalty:.1g}")


def cost(options):
    """From cached features to the verdict; cleanlab is not tuned. The first turn only pays for imports."""
    print_header("set", "ours, s", "cleanlab, s", "ratio")
    for split in splits(options):
        given = split.labels(NOISES[split.name][1], 0)
        cleanlab(split.vectors[:200], np.arange(200) % 2, PENALTY)
        ours = min(seconds(verdict_from_features, split, given) for _ in range(options.seeds + 1))
        theirs = min(seconds(cleanlab, split.vectors, given, PENALTY) for _ in range(options.seeds))
        print_row(split.name, f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.1f}×")


def verdict_from_features(split, given):
    split.forget()
    split.train(given)
    return split.dropped()


def share_or_column(text):
    return text if text.isalpha() else float(text)


def captions(options):
    split = Split(options.data, options.work, "flickr")
    print_header("swapped", "estimated", "ours")
    for share in (0, 0.1, 0.3):
        rows, own = [], split.column("caption")
        for seed in range(options.seeds):
            given, chosen = (
                own.copy(),
                np.random.default_rng(seed).permutation(len(own))[: int(share * len(own))],
            )
            given[chosen] = own[np.roll(chosen, 1)]
            outcome = split.train(given, role="caption", seed=seed)
            rows.append((100 * outcome.summary["estimated_noise"], result(split.dropped(), given != own)))
        print_row(100 * share, *np.transpose(rows))


def paper(options):
    """The reference is trained on the same images with their true labels."""
    print_header("set", "noise", "F1", "F1, the paper's votes alone", "accuracy", "accuracy, uniform weights")
    quality, retention = [], []
    for split, test in zip(splits(options), splits(options, "test"), strict=True):
        for noise in (0, 0.2, 0.4, 0.5, 0.6):
            rows = []
            for seed in range(options.seeds if noise >= 0.4 else 1):
                given, settings = split.labels(noise, seed), {"reference": split.source, "seed": seed}
                uniform = test.accuracy(split.train(given, weighting="uniform", **settings))
                accuracy, wrong = (
                    test.accuracy(split.train(given, **settings)),
                    given != split.column("label"),
                )
                dropped = split.dropped()
                rows.append(
                    (result(dropped, wrong), result(split.dropped(PAPER_VOTES), wrong), accuracy, uniform)
                )
                quality.append(1 - wrong.mean())
                retention.append(1 - dropped.mean())
            print_row(split.name, str(noise), *np.transpose(rows))
    print(
        f"Pearson, retention and quality: {np.corrcoef(quality, retention)[0, 1]:.4f} in {len(quality)} pools"
    )


def stressed(split, case, noise, seed):
    """The labels to give, which are right, and which samples the case puts at risk."""
    truth, random = split.column("label"), np.random.default_rng([seed, 1])
    chosen = random.permutation(truth.max() + 1)[: truth.max() // 3]
    given, names = split.labels(noise, seed), np.empty(truth.max() + 1, object)
    names[truth] = split.column("label_name")
    absent, at_risk = np.zeros(len(truth), bool), np.isin(truth, chosen)
    if case == "no names":
        names, at_risk = np.array([f"n{number:08}" for number in range(len(names))]), ~absent
    elif case == "misleading names":
        names[chosen] = names[np.roll(chosen, 1)]
    else:
        for place, label in enumerate(chosen):
            absent[np.flatnonzero(truth == label)[1 + place % 8 :]] = True
    return np.where(absent, None, names[given]), (given == truth)[~absent], at_risk[~absent], ~absent


def safety(options):
    print_header("set", "case", "noise", "F1, or % lost", "% of the right samples at risk that are kept")
    for split in splits(options):
        for case in ("no names", "misleading names", "rare classes"):
            for noise in (0, 0.1):
                rows = []
                for seed in range(options.seeds if noise else 1):
                    given, right, at_risk, present = stressed(split, case, noise, seed)
                    split.train(given, seed=seed, class_names="")
                    dropped = split.dropped()[present]
                    rows.append((result(dropped, ~right), 100 * (~dropped)[right & at_risk].mean()))
                print_row(split.name, case, str(noise), *np.transpose(rows))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (labels, cost, captions, paper, safety)}
    arguments = parser(__doc__)
    arguments.add_argument("part", choices=parts)
    arguments.add_argument("sets", nargs="*", default=list(NOISES))
    arguments.add_argument("--model", default=IMAGE_MODEL)
    arguments.add_argument("--noises", nargs="+", type=share_or_column, help="for `labels`")
    options = arguments.parse_args()
    torch.set_num_threads(1)
    with threadpool_limits(1):
        parts[options.part](options)
