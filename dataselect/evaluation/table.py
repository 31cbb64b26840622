"""An evaluation's figures as tables of text, for the terminal and for the report."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dataselect.errors import counted

METRICS = {
    "accuracy": "accuracy",
    "balanced": "balanced",
    "image_to_text": "image→text R@1",
    "text_to_image": "text→image R@1",
    "worst_group": "worst group",
}
MOST_GROUPS = 12

Summary = Mapping[str, Any]
"""An evaluation as `evaluation.json` holds it."""


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]

    def lines(self) -> Iterator[str]:
        rows = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        yield self.title
        for name, *figures in rows:
            cells = (cell.rjust(width) for cell, width in zip(figures, widths[1:], strict=True))
            yield "  " + "   ".join([name.ljust(widths[0]), *cells]).rstrip()


def figure(values: Sequence[float]) -> str:
    """The mean over seeds, and the standard deviation where there are several."""
    spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.1f}{spread}"


def scores_table(summary: Summary) -> Table:
    names = [name for name in METRICS if name in summary["manifests"][0]["subset"]["metrics"]]

    def row(title: str, arm: Mapping[str, Any]) -> list[str]:
        return [title, f"{arm['samples']:,}", *(figure(arm["metrics"][name]) for name in names)]

    rows = []
    for each in summary["manifests"]:
        rows += [row(each["name"], each["subset"]), row("  random", each["random"])]
        rows.append(["  gain", "", *(f"{each['gain'][name]:+.1f}" for name in names)])
    if summary["pool"]:
        rows.append(row("whole pool", summary["pool"]))
    model = summary["model"]
    trained = f"A probe on {model}" if summary["train"] == "head" else f"{model}, fine-tuned"
    tested = counted(summary["test_samples"], "test image")
    spread = f", ± one standard deviation over {summary['seeds']} seeds" if summary["seeds"] > 1 else ""
    return Table(
        f"{trained}: percent of {tested}{spread}", ["", "samples", *(METRICS[name] for name in names)], rows
    )


def group_table(summary: Summary, manifest: Mapping[str, Any]) -> Table | None:
    """The groups that the subset's model does worst on come first."""
    if not (groups := summary["groups"]):
        return None
    arms = {"subset": manifest["subset"], "random": manifest["random"], "pool": summary["pool"]}
    columns = {"test images": [f"{count:,}" for count in groups["test_samples"]]}
    if groups["pool_shares"]:
        for title, shares in (("pool", groups["pool_shares"]), ("subset", manifest["group_shares"])):
            columns[f"% of {title}"] = [f"{share:.1f}" for share in shares]
    for title, arm in arms.items():
        if arm:
            columns[title] = [figure(values) for values in arm["groups"]]
    order = sorted(range(len(groups["names"])), key=lambda group: sum(arms["subset"]["groups"][group]))
    rows = [[groups["names"][group], *(cells[group] for cells in columns.values())] for group in order]
    cut = f" (the worst {MOST_GROUPS} of {len(rows):,})" if len(rows) > MOST_GROUPS else ""
    what = "Accuracy" if summary["task"] == "classify" else METRICS["image_to_text"]
    title = f"{what} by {groups['by']}, for {manifest['name']}{cut}"
    return Table(title, ["", *columns], rows[:MOST_GROUPS])
