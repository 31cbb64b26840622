"""`demo`: draw a long-tailed pool, rank it without labels, and count the rare kinds that were kept."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dataselect.drawings import RARE, draw_pool
from dataselect.progress import Progress, Silent
from dataselect.stages.options import Options, Outcome, PathLike
from dataselect.stages.rank import rank
from dataselect.stages.report import report
from dataselect.stages.run import command
from dataselect.work.files import atomic

RATIO = "0.1"


@command
def demo(
    folder: PathLike = "dataselect-demo",
    *,
    backbone: PathLike | None = None,
    device: str | None = None,
    seed: int | None = None,
    progress: Progress | None = None,
) -> Outcome:
    """Run the real pipeline on drawn pictures. The pool, the work and the report all go into `folder`."""
    home, progress = Path(folder).expanduser().absolute(), progress or Silent()
    pool = home / f"drawings-{seed or 0}" / "pictures.parquet"
    if not pool.exists():
        progress.say(f"Drawing a pool in {pool.parent}.")
        _write_pool(pool, seed or 0)
    options: Options = {"work": home / "work", "device": device, "seed": seed, "progress": progress}
    ranked = rank(pool, ratio=RATIO, output=home / "keep.parquet", backbone=backbone, **options)
    assert ranked.manifest is not None
    kinds = pq.read_table(pool, columns=["key", "kind"]).to_pydict()
    kind_of = dict(zip(kinds["key"], kinds["kind"], strict=True))
    figures = rare_kinds_kept(
        kinds["kind"], [kind_of[key] for key in ranked.manifest.table["key"].to_pylist()]
    )
    page = report(ranked.manifest, home / "report.html", **options).path
    progress.say(_in_words(figures))
    return Outcome(
        page, {"command": "demo", "path": page, "manifest": ranked.path, **figures}, ranked.manifest
    )


def _write_pool(path: Path, seed: int) -> None:
    """`kind` is no name by which labels are found, so the ranking never sees it."""
    rows = [{"key": f"{row:04}", "jpg": jpg, "kind": kind} for row, (kind, jpg) in enumerate(draw_pool(seed))]
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as temporary:
        pq.write_table(pa.Table.from_pylist(rows), temporary)


def rare_kinds_kept(pool: Sequence[str], subset: Sequence[str]) -> dict[str, Any]:
    """The share of the rare kinds that the subset holds, and that a random one of its size is expected to."""
    rare = {kind: count for kind, count in Counter(pool).items() if count <= RARE}
    missed = [
        math.comb(len(pool) - count, len(subset)) / math.comb(len(pool), len(subset))
        for count in rare.values()
    ]
    return {
        "samples": len(pool),
        "kept": len(subset),
        "rare_kinds": len(rare),
        "rare_share": len(rare.keys() & subset) / len(rare),
        "random_rare_share": 1 - sum(missed) / len(rare),
    }


def _in_words(figures: dict[str, Any]) -> str:
    return (
        "Of the {rare_kinds} rare kinds, these {kept} pictures show {rare_share:.0%}; "
        "a random {kept} would show {random_rare_share:.0%}."
    ).format(**figures)
