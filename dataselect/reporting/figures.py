"""The page's plots. Each has a bounded number of marks, whatever the pool's size."""

import numpy as np

from dataselect.reporting.content import Gains, Retention
from dataselect.reporting.plots import Axis, Plot, as_percent
from dataselect.reporting.support import Support, shares, usual_range

MOST_DOTS = 5000
GAIN_STEPS = 100
RARITY_STEPS = 10
WIDEST_RATIO = 20


def support_by_frequency(support: Support) -> Plot:
    """A dot per concept: how common it is in the pool, against its support over that of random subsets."""
    latents = np.flatnonzero(support.expected > 0)
    latents = latents[_spread(len(latents), MOST_DOTS)]
    frequency, ratio = support.frequency[latents], support.subset[latents] / support.expected[latents]
    reach = max(np.quantile(np.abs(np.log(ratio.clip(1 / WIDEST_RATIO, WIDEST_RATIO))), 0.995), 0.5)
    plot = Plot(
        Axis.around("Share of the pool's images that have the concept", frequency, True, label=as_percent),
        Axis.around("Support, as a multiple of random subsets'", np.exp([-reach, reach]), True, label=_times),
    )
    for kind in ("unchanged", "reduced", "enhanced"):
        mask, legend = support.kinds[kind][latents], f"{support.kinds[kind].sum():,} {kind}"
        plot = plot.dots(frequency[mask], ratio[mask], kind, legend)
    return plot.rule(y=1)


def support_by_rarity(support: Support) -> Plot:
    """The share of all support that goes to each tenth of the concepts, over that in random subsets."""
    latents = np.flatnonzero(support.expected > 0)
    latents = latents[np.argsort(support.frequency[latents], kind="stable")]
    starts = _spread(len(latents) + 1, RARITY_STEPS + 1)[:-1]
    own, random = (
        np.add.reduceat(shares(each)[..., latents], starts, axis=-1)
        for each in (support.subset, support.random)
    )
    own, (low, high) = own / random.mean(0) - 1, usual_range(random / random.mean(0) - 1)
    middle = (np.arange(len(starts)) + 0.5) / len(starts)
    plot = Plot(
        Axis("Concepts, from the rarest to the commonest", 0, 1, label=as_percent),
        Axis.around(
            "Share of all support, beside random subsets'", np.array([own, low, high]), label=_change
        ),
    )
    plot = plot.band(middle, low, high, "unchanged", "95% of random subsets").rule(y=0)
    return plot.line(middle, own, "subset", "this subset").dots(middle, own, "subset large")


def gain_by_budget(gains: Gains) -> Plot:
    """The picks' gains, averaged over equal steps of the budget."""
    picks = np.flatnonzero(np.isfinite(gains.values))
    steps = np.array_split(picks, min(GAIN_STEPS, len(picks)))
    middle = np.array([step.mean() + 1 for step in steps])
    means = np.array([gains.values[step].mean() for step in steps])
    steep = bool(means.min() > 0 and means.max() > 30 * means.min())
    plot = Plot(Axis("Samples kept", 0, len(gains.values)), Axis.around("Gain per pick", means, steep))
    plot = plot.line(middle, means, "subset", "mean gain")
    return plot.rule(x=gains.cut, legend="this subset's size") if gains.cut < len(gains.values) else plot


def retention_by_size(retention: Retention) -> Plot:
    shown = _spread(len(retention.total), MOST_DOTS)
    sizes, kept = retention.total[shown], retention.shares[shown]
    plot = Plot(
        Axis.around("Samples of the class in the pool", sizes, True),
        Axis.around("Share kept", kept, label=as_percent),
    )
    overall = retention.kept.sum() / retention.total.sum()
    return plot.dots(sizes, kept, "subset large", "a class").rule(y=overall, legend="all classes")


def _spread(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def _times(ratio: float) -> str:
    return f"{ratio:g}×"


def _change(share: float) -> str:
    return f"{100 * share:+g}%".replace("-", "−") if share else "0"
