"""How well each selector's subsets train a probe on frozen features.

    python benchmarks/quality.py                 # every set and selector, then the summary
    python benchmarks/quality.py --backbones     # the default on CUB, under three backbones

Features, SAEs, rankings and scores are cached in --work, whose pools' remembered settings this changes.
A seed sets the SAE's training and whatever a selector draws at random.
"""

import json
from functools import cache

import numpy as np
from common import parser
from quality_peers import Dynamics, apricot_facility, ccs, hardest_first
from quality_sets import NAMES, splits
from quality_tables import RATIOS, print_backbones, print_set, print_summary

from dataselect.evaluation.metrics import class_metrics
from dataselect.evaluation.probe import fit_probe
from dataselect.model_names import DEFAULT_BACKBONE
from dataselect.work.files import atomic
from dataselect.work.results import digest

PROBES = ("resnet18", "clip-b32")
BACKBONES = (DEFAULT_BACKBONE, "clip-b32", "siglip-base")
RANDOM_SUBSETS = 10
RANK_OPTIONS = {
    "default": {},
    "paper": {"preset": "paper"},
    "paper, β = 2": {"preset": "paper", "beta": 2},
    "facility": {"method": "facility"},
    "k-center": {"method": "k-center"},
    "rarity": {"method": "rarity"},
}


class Judge:
    """Scores a subset by the mean over the probes. Scores are kept on disk, by the subset's rows."""

    def __init__(self, train, test, probes):
        self.labels, self.answers = train.labels, test.labels
        self.features = [(train.features(model), test.features(model)) for model in probes]
        groups = test.columns.get("group")
        self.groups = np.unique(groups, return_inverse=True)[1] if groups and all(groups) else None
        self.key = digest([digest(self._fit(np.arange(0, len(self.labels), 7), 0).weight), probes])
        self.path = train.work / f"quality-{self.key}.json"  # another probe or other data: another file
        self.known = json.loads(self.path.read_text()) if self.path.exists() else {}

    def _fit(self, rows, probe):
        return fit_probe(self.features[probe][0], self.labels, rows)

    def __call__(self, order, ratio):
        rows = np.sort(order[: int(ratio * len(order))])
        if digest(rows) not in self.known:
            scores = [
                class_metrics(self._fit(rows, probe).predict(test), self.answers, self.groups)
                for probe, (_, test) in enumerate(self.features)
            ]
            self.known[digest(rows)] = {name: np.mean([s[name] for s in scores]) for name in scores[0]}
        return self.known[digest(rows)]

    def save(self):
        with atomic(self.path) as temporary:
            temporary.write_text(json.dumps(self.known))


def at_every_ratio(order):
    return dict.fromkeys(RATIOS, order)


@cache
def apricot_order(train, labelled):
    embeddings, labels = train.encoded()[1], train.labels if labelled else None
    path = train.work / f"quality-apricot-{digest([digest(embeddings), labelled])}.npy"
    if not path.exists():
        with atomic(path) as temporary, temporary.open("wb") as file:
            np.save(file, apricot_facility(embeddings, labels))
    return np.load(path)


def peer_orders(train, labelled, seed):
    """Training dynamics need labels."""
    yield "apricot", at_every_ratio(apricot_order(train, labelled))
    if labelled:
        dynamics = Dynamics.record(train.encoded()[1], train.labels, seed)
        yield "EL2N", at_every_ratio(hardest_first(dynamics.el2n, train.labels, seed))
        yield "Forgetting", at_every_ratio(hardest_first(dynamics.forgetting, train.labels, seed))
        yield "CCS", {ratio: ccs(dynamics.hardness, train.labels, ratio, seed) for ratio in RATIOS}


def orders(train, backbone, seeds, selectors, peers):
    """Yields a selector's name, whether it saw labels, and its order for each ratio."""
    for seed in range(seeds):
        train.prepare(backbone, seed)
        for labelled in (True, False):
            for name in selectors:
                order = train.rank(per_class=labelled, seed=seed, **RANK_OPTIONS[name])
                yield name, labelled, at_every_ratio(order)
            for name, by_ratio in peer_orders(train, labelled, seed) if peers else ():
                yield name, labelled, by_ratio
    for seed in range(RANDOM_SUBSETS):
        for labelled in (True, False):
            yield (
                "random",
                labelled,
                at_every_ratio(train.rank(per_class=labelled, seed=seed, method="random")),
            )


def measure(name, arguments, backbone=DEFAULT_BACKBONE, selectors=RANK_OPTIONS, peers=True, probes=PROBES):
    """scores[metric][selector][labelled, ratio] is a list over the seeds."""
    train, test = splits(name, arguments.data, arguments.work)
    judge, scores = Judge(train, test, probes), {}

    def note(selector, cell, metrics):
        for metric, value in metrics.items():
            scores.setdefault(metric, {}).setdefault(selector, {}).setdefault(cell, []).append(value)

    for selector, labelled, by_ratio in orders(train, backbone, arguments.seeds, selectors, peers):
        for ratio, order in by_ratio.items():
            note(selector, (labelled, ratio), judge(order, ratio))
        judge.save()
    note("whole pool", None, judge(np.arange(len(train.labels)), 1))
    return scores


def main():
    options = parser(__doc__)
    options.add_argument("--sets", nargs="+", choices=NAMES, default=NAMES)
    options.add_argument("--backbones", nargs="*", help=f"default: {', '.join(BACKBONES)}")
    arguments = options.parse_args()
    if arguments.backbones is not None:
        selectors = ("default", "paper", "facility")
        print_backbones(  # CLIP would be judging its own choice, so only ResNet-18 does
            {
                backbone: measure("cub", arguments, backbone, selectors, peers=False, probes=PROBES[:1])
                for backbone in arguments.backbones or BACKBONES
            }
        )
        return
    results = {}
    for name in arguments.sets:
        results[name] = measure(name, arguments)
        print_set(name, results[name])
    print_summary(results)


if __name__ == "__main__":
    main()
