"""The quality benchmark's tables. Scores are indexed [metric][selector][labelled, ratio][seed]."""

import numpy as np
from common import print_header, print_row

RATIOS = (0.1, 0.3, 0.7)
CELLS = [(labelled, ratio) for labelled in (True, False) for ratio in RATIOS]
METRICS = {"balanced": "balanced accuracy", "worst_group": "worst-group accuracy"}


def cell_name(labelled, ratio):
    return f"{ratio:.0%}".replace("%", " %") + ("" if labelled else ", no labels")


def mean_and_spread(values):
    spread = np.std(values, ddof=1) if len(values) > 1 else 0
    return f"{np.mean(values):.1f}" + (f" ± {spread:.1f}" if spread >= 0.05 else "")


def selectors(scores):
    return {name: cells for name, cells in scores.items() if name != "whole pool"}


def best(scores, cell):
    means = {name: np.mean(cells[cell]) for name, cells in selectors(scores).items() if cell in cells}
    return max(means, key=means.get)


def print_set(name, results):
    """The best of each column is bold."""
    for metric in filter(results.__contains__, METRICS):
        scores = results[metric]
        print(f"\n### {name}: {METRICS[metric]} (whole pool: {scores['whole pool'][None][0]:.1f})\n")
        print_header("selector", *(cell_name(*cell) for cell in CELLS))
        for selector, cells in selectors(scores).items():
            shown = {cell: mean_and_spread(values) for cell, values in cells.items()}
            shown |= {cell: f"**{shown[cell]}**" for cell in cells if best(scores, cell) == selector}
            print_row(selector, *(shown.get(cell, "") for cell in CELLS))


def lead(scores, selector, other, cell):
    return np.mean(scores[selector][cell]) - np.mean(scores[other][cell])


def print_summary(results):
    balanced = {name: scores["balanced"] for name, scores in results.items()}
    print("\n### Points of balanced accuracy over random, mean over the sets\n")
    print_header("selector", *(cell_name(*cell) for cell in CELLS), "10 % and 30 %")
    for selector, cells in selectors(next(iter(balanced.values()))).items():
        leads = {
            cell: np.mean([lead(s, selector, "random", cell) for s in balanced.values()]) for cell in cells
        }
        small = [leads.get(cell) for cell in CELLS if cell[1] < 0.5]
        shown = [f"{leads[cell]:+.1f}" if cell in leads else "" for cell in CELLS]
        if selector != "random":
            print_row(selector, *shown, "" if None in small else f"{np.mean(small):+.2f}")
    print("\n### Where the default is behind random\n")
    print_header("set", "cell", "points behind", "random's spread")
    for name, scores in balanced.items():
        for cell in CELLS:
            if (behind := lead(scores, "random", "default", cell)) > 0:
                spread = np.std(scores["random"][cell], ddof=1)
                print_row(name, cell_name(*cell), f"{behind:.2f}", f"{spread:.2f}")


def print_backbones(results):
    cells = [cell for cell in CELLS if cell[1] < 0.5]
    print_header("backbone", "selector", *(cell_name(*cell) for cell in cells))
    for backbone, scores in results.items():
        for selector, values in selectors(scores["balanced"]).items():
            if selector != "random":
                print_row(backbone, selector, *(mean_and_spread(values[cell]) for cell in cells))
    print_row("", "random", *(mean_and_spread(scores["balanced"]["random"][cell]) for cell in cells))
