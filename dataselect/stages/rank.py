"""`rank`: an order of the candidates in which every prefix is a good subset, and a cut of it."""

import os
from dataclasses import asdict, dataclass, replace
from decimal import Decimal
from typing import Any, Unpack

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dataselect.errors import UsageError, counted
from dataselect.graph.settings import GraphSettings
from dataselect.manifests.budget import Budget
from dataselect.manifests.columns import from_numpy, to_numpy
from dataselect.manifests.model import Manifest
from dataselect.manifests.places import is_absent, local_path
from dataselect.manifests.rows import read_head
from dataselect.ranking.settings import PAPER_GRAPH, PAPER_RANK, RankSettings
from dataselect.stages.build_graph import graph_step, load_graph
from dataselect.stages.catalog import Selection
from dataselect.stages.choosing import Scope, check_destination, deliver, find_rows, load, make_manifest
from dataselect.stages.encode import CONCEPT_COPIES, EMBEDDING_COPIES, Encoded
from dataselect.stages.features import decodable
from dataselect.stages.options import GivenManifest, Options, Outcome, PathLike, Source, given
from dataselect.stages.recipe import Recipe
from dataselect.stages.run import Run, command, open_run
from dataselect.work.plan import Step
from dataselect.work.results import Result, digest
from dataselect.work.scratch import Scratch

RANKING = "ranking.parquet"
VERSION = 1


@command
def rank(
    source: Source = (),
    *,
    ratio: float | str | Decimal | None = None,
    count: int | None = None,
    output: PathLike | None = None,
    method: str | None = None,
    typical: float | None = None,
    beta: float | None = None,
    support_neighbors: int | None = None,
    utility: str | None = None,
    normalize_similarities: bool = True,
    per_class: bool = True,
    preset: str | None = None,
    backbone: PathLike | None = None,
    keep: GivenManifest | None = None,
    within: GivenManifest | None = None,
    exclude: GivenManifest | None = None,
    **options: Unpack[Options],
) -> Outcome:
    """Rank the pool, making whatever that lacks, and keep the best `ratio` or `count` (default: all)."""
    if preset not in (None, "paper"):
        raise UsageError(f"--preset {preset} is unknown; the only one is paper.")
    budget = Budget.parse(ratio, count)
    typed = given(
        method=method, typical=typical, beta=beta, support_neighbors=support_neighbors, utility=utility
    )
    typed |= given(
        per_class=per_class, normalize_similarities=normalize_similarities, seed=options.get("seed")
    )
    settings = RankSettings(**{**(PAPER_RANK if preset else {}), **typed})
    check_destination(output)
    scope, earlier = Scope.load(within, exclude), _load_kept(keep, output)
    with open_run("rank", source, options, [*scope.manifests, *filter(None, [earlier])]) as run:
        check_destination(output, run)
        recipe, candidates = Recipe.remembered(run).with_backbone(backbone), scope.candidates(run)
        budget.of(len(candidates))  # a budget of nothing fails now, not after the work
        graph = _graph_for(recipe.graph, settings, paper=bool(preset))
        ranking = Ranking(run, recipe, graph, settings, candidates, _kept(run, earlier, candidates))
        step = ranking.step()
        run.make(step)
        described = {**replace(recipe, graph=graph).describe(), "rank": asdict(settings)}
        return _cut(run, step, candidates, budget, described, output)


def _load_kept(keep: GivenManifest | None, output: PathLike | None) -> Manifest | None:
    if keep is not None and output is not None and not isinstance(keep, Manifest):
        names = [local_path(path) or path for path in (os.fspath(keep), os.fspath(output))]
        if names[0] == names[1] != "-" and is_absent(os.fspath(keep)):  # a nightly job's first night
            return None
    return load(keep)


def _kept(run: Run, earlier: Manifest | None, candidates: Selection) -> np.ndarray:
    """The positions among the candidates of an earlier selection's samples, in its order."""
    rows = find_rows(run, earlier, "--keep") if earlier else np.empty(0, np.int64)
    positions = np.searchsorted(candidates.rows, rows).clip(max=len(candidates) - 1)
    return positions[candidates.rows[positions] == rows]


def _graph_for(remembered: GraphSettings, settings: RankSettings, paper: bool) -> GraphSettings:
    graph = replace(
        remembered, per_class=remembered.per_class and settings.per_class, **(PAPER_GRAPH if paper else {})
    )
    return replace(graph, neighbors=max(graph.neighbors, settings.support_neighbors))


@dataclass(frozen=True, eq=False)
class Ranking:
    run: Run
    recipe: Recipe
    graph: GraphSettings
    settings: RankSettings
    candidates: Selection
    kept: np.ndarray

    def step(self) -> Step:
        run, needs = self.run, self.settings.needs
        encoded = Encoded.describe(run, self.recipe, self.candidates) if needs else None
        seen = encoded or decodable(run, self.candidates)
        graph = (
            graph_step(run, encoded, self.graph, self.recipe.graph) if encoded and "graph" in needs else None
        )
        labels = self.candidates.classes_digest if self.settings.per_class else None
        inputs = {
            "candidates": self.candidates.digest,
            "labels": labels,
            "concepts": encoded.step.result.fingerprint if encoded else None,
            "graph": graph.result.fingerprint if graph else None,
            "kept samples": digest(self.kept),
        }
        result = Result("rank", VERSION, {**asdict(self.settings), "per_class": labels is not None}, inputs)

        def make(scratch: Scratch) -> dict[str, Any]:
            data = {
                "concepts": encoded.concepts(scratch.allocate) if encoded and "concepts" in needs else None,
                "embeddings": seen.store.embeddings(scratch.allocate) if "embeddings" in needs else None,
                "graph": graph and load_graph(run, graph),
            }
            return self._make(scratch, seen.store.usable, data)

        steps = [seen.step, graph] if graph else [seen.step]
        disk = 30 * len(self.candidates)
        copies = CONCEPT_COPIES if "concepts" in needs else EMBEDDING_COPIES if needs else 0
        return run.step(result, make, steps, settings=asdict(self.settings), disk=lambda: disk, copies=copies)

    def _make(self, scratch: Scratch, usable: np.ndarray, data: dict[str, Any]) -> dict[str, Any]:
        from dataselect.ranking.order import rank_samples

        samples, positions = self.candidates.only(usable), np.flatnonzero(usable)
        ranking = rank_samples(
            self.settings,
            len(samples),
            **data,
            groups=samples.classes() if self.settings.per_class else None,
            keep=np.searchsorted(positions, self.kept[usable[self.kept]]),
            device=self.run.devices()[0],
            workers=self.run.workers,
            allocate=scratch.allocate,
            checkpoint=scratch,
            progress=self.run.progress,
        )
        return write_ranking(scratch, self.candidates, positions[ranking.order], ranking.gains)


def write_ranking(
    scratch: Scratch, candidates: Selection, order: np.ndarray, gains: np.ndarray
) -> dict[str, Any]:
    table = candidates.catalog.take(["shard", "key"], candidates.rows[order])
    table = table.append_column("candidate", pa.array(order)).append_column("gain", pa.array(gains))
    with scratch.file(RANKING) as path:
        pq.write_table(table, path)
    return {"samples": len(order)}


def _cut(
    run: Run,
    step: Step,
    candidates: Selection,
    budget: Budget,
    recipe: dict[str, Any],
    output: PathLike | None,
) -> Outcome:
    ranked = run.work.summary(step.result)["samples"]
    run.report_rejects(len(candidates) - ranked)
    count = budget.of(ranked)
    head = read_head(run.folder(step) / RANKING, ["shard", "key", "candidate", "gain"], count)
    columns = {name: head[name] for name in ("shard", "key", "gain")}
    columns["rank"] = from_numpy(np.arange(1, count + 1))
    manifest = make_manifest(run, candidates.rows[to_numpy(head["candidate"])], columns, recipe)
    outcome = deliver(run, manifest, output, candidates=ranked)
    run.progress.say(f"Kept {count:,} of {counted(ranked, 'sample')} ({count / ranked:.1%}).")
    return outcome
