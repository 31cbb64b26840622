"""`build-graph`: each candidate's nearest neighbours."""

from dataclasses import asdict
from typing import Any, Unpack

import pyarrow.parquet as pq

from dataselect.arrays import Graph
from dataselect.graph.settings import GraphSettings
from dataselect.stages.choosing import Scope
from dataselect.stages.encode import CONCEPT_COPIES, EMBEDDING_COPIES, Encoded
from dataselect.stages.options import GivenManifest, Options, Outcome, Source, given
from dataselect.stages.recipe import Recipe
from dataselect.stages.run import Run, command, open_run
from dataselect.work.parts import block, list_column
from dataselect.work.plan import Step
from dataselect.work.results import Result
from dataselect.work.scratch import Scratch

GRAPH = "graph.parquet"


@command
def build_graph(
    source: Source = (),
    *,
    neighbors: int | None = None,
    space: str | None = None,
    exact: bool = False,
    per_class: bool = True,
    within: GivenManifest | None = None,
    exclude: GivenManifest | None = None,
    **options: Unpack[Options],
) -> Outcome:
    """Find each sample's nearest neighbours. `rank` keeps these settings."""
    typed = given(neighbors=neighbors, space=space, seed=options.get("seed"))
    settings = GraphSettings(exact=exact, per_class=per_class, **typed)
    scope = Scope.load(within, exclude)
    with open_run("build-graph", source, options, scope.manifests) as run:
        encoded = Encoded.describe(run, Recipe.remembered(run), scope.candidates(run))
        step = graph_step(run, encoded, settings, remember=settings)
        run.make(step)
        summary = run.work.summary(step.result)
        run.report_rejects(len(encoded.store.selection) - summary["samples"])
        return run.outcome(run.folder(step) / GRAPH, graph=summary)


def graph_step(run: Run, encoded: Encoded, settings: GraphSettings, remember: GraphSettings) -> Step:
    """`remember` differs from `settings` under options that hold for one run only."""
    selection = encoded.store.selection
    labels = selection.classes_digest if settings.per_class else None
    described = {**asdict(settings), "per_class": labels is not None}
    family = encoded.step.result
    if settings.space == "dense":  # embeddings are the backbone's alone
        described, sae = {**described, **family.settings}, None
    else:
        sae = family.fingerprint
    result = Result(
        "build-graph", 1, described, {"candidates": selection.digest, "labels": labels, "SAE": sae}
    )

    def make(scratch: Scratch) -> dict[str, Any]:
        from dataselect.graph.build import build_graph

        usable = selection.only(encoded.store.usable)
        dense = settings.space == "dense"
        points = encoded.store.embeddings(scratch.allocate) if dense else encoded.concepts(scratch.allocate)
        groups = usable.classes() if labels else None
        graph, facts = build_graph(
            points, groups, settings, run.devices()[0], run.workers, run.progress, scratch.allocate, scratch
        )
        table = usable.table(["shard", "key"])
        for name, matrix in vars(graph).items():
            table = table.append_column(name, list_column([matrix.shape[1]] * len(matrix), matrix.ravel()))
        with scratch.file(GRAPH) as path:
            pq.write_table(table, path)
        if facts["method"] != "exact":
            run.progress.say(f"The search is approximate; on a sample, its recall is {facts['recall']:.3f}.")
        return {**facts, "samples": len(usable)}

    disk = len(selection) * (8 * settings.neighbors + 10)
    copies = EMBEDDING_COPIES if settings.space == "dense" else CONCEPT_COPIES
    return run.step(result, make, [encoded.step], settings=asdict(remember), disk=lambda: disk, copies=copies)


def load_graph(run: Run, step: Step) -> Graph:
    file = pq.ParquetFile(run.folder(step) / GRAPH)
    return Graph(*(block(file.read([name])[name]).copy() for name in ("neighbors", "similarities")))
