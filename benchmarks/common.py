"""What every benchmark shares: its options, a stopwatch, and Markdown tables."""

import argparse
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from dataselect.progress import Silent


def parser(description):
    made = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    made.add_argument("--data", type=Path, default=Path("../shared/data"), help="the folder of data sets")
    made.add_argument("--work", type=Path, default=Path("dataselect-work"), help="where features are cached")
    made.add_argument("--seeds", type=int, default=3)
    return made


class Stopwatch(Silent):
    """Images per second after the first `skip`, which several threads finish at about the same time."""

    def __init__(self, skip):
        self.skip, self.marks = skip, []

    def advance(self, count):
        self.marks += [time.perf_counter()] * count

    @contextmanager
    def task(self, name, total, unit):
        self.marks = []
        yield self.advance

    @property
    def rate(self):
        return (len(self.marks) - self.skip) / (self.marks[-1] - self.marks[self.skip - 1])


def print_header(*names):
    print(f"| {' | '.join(names)} |\n{'|---' * len(names)}|", flush=True)


def print_row(*cells):
    """A list of figures is shown as its mean, and its range where it has one."""

    def shown(cell):
        if isinstance(cell, str):
            return cell
        low, high = np.min(cell), np.max(cell)
        return f"{np.mean(cell):.1f}" + (f" ({low:.1f}–{high:.1f})" if high - low >= 0.05 else "")

    print(f"| {' | '.join(map(shown, cells))} |", flush=True)
