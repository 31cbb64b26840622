"""`filter`: the candidates that pass a sequence of rules, as a manifest or as shards."""

from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Unpack

import numpy as np

from dataselect.errors import UsageError, counted
from dataselect.manifests.budget import Budget
from dataselect.manifests.columns import from_numpy
from dataselect.manifests.formats import NUMBERS, SHARD_SIZE, Export, is_export
from dataselect.manifests.model import Manifest
from dataselect.manifests.rows import stable_order
from dataselect.manifests.where import Where
from dataselect.mimic.settings import VOTERS, parse_votes
from dataselect.pool.urls import redact
from dataselect.stages.beside import check_source
from dataselect.stages.choosing import Scope, check_destination, deliver, make_manifest
from dataselect.stages.filter_copies import copy_rules
from dataselect.stages.filter_rules import (
    CLIP_SCORE,
    MIMIC_SCORES,
    ClipScores,
    Condition,
    Cut,
    Mimic,
    MimicScores,
    Rule,
    Sieve,
)
from dataselect.stages.mimic import clip_score_steps, mimic_steps
from dataselect.stages.options import GivenManifest, Options, Outcome, PathLike, Source, given, paths
from dataselect.stages.run import Run, command, open_run


@dataclass(frozen=True)
class Request:
    """The rules that were asked for."""

    mimic: bool
    votes: tuple[str, ...] | None  # None unless typed
    where: Where | None
    dedup: bool
    unlike: tuple[str, ...]
    budget: Budget

    def mentions(self, column: str) -> bool:
        return self.where is not None and self.where.mentions(column)

    def describe(self) -> dict[str, Any]:
        return given(
            mimic=self.mimic or None,
            votes=self.votes and list(self.votes),
            where=self.where and self.where.text,
            dedup=self.dedup or None,
            unlike=[redact(source) for source in self.unlike] or None,
            ratio=self.budget.ratio and str(self.budget.ratio),
            count=self.budget.count,
        )


@command
def filter(
    source: Source = (),
    *,
    mimic: bool = False,
    votes: str | None = None,
    where: str | None = None,
    dedup: bool = False,
    unlike: Source | None = None,
    ratio: float | str | Decimal | None = None,
    count: int | None = None,
    within: GivenManifest | None = None,
    exclude: GivenManifest | None = None,
    output: PathLike | None = None,
    shard_size: int | None = None,
    **options: Unpack[Options],
) -> Outcome:
    """Keep the samples that pass every rule, making only what the rules need."""
    condition = None if where is None else Where.parse(where)
    voters = None if votes is None else parse_votes(votes)
    if unlike is not None:
        check_source(unlike, "--unlike")
    request = Request(mimic, voters, condition, dedup, tuple(paths(unlike)), Budget.parse(ratio, count))
    _check_usage(request, output, shard_size)
    check_destination(output)
    scope = Scope.load(within, exclude)
    with open_run("filter", source, options, scope.manifests) as run:
        check_destination(output, run)
        sieve = _start(run, scope)
        rules = _rules(request, sieve)
        run.make(*(step for rule in rules for step in rule.steps))
        for rule in rules:
            rule.apply(sieve)
        return _finish(sieve, _recipe(request, scope), output, shard_size or SHARD_SIZE)


def _check_usage(request: Request, output: PathLike | None, shard_size: int | None) -> None:
    if request.votes and not (request.mimic or request.mentions("keep_probability")):
        raise UsageError("--votes says who decides under --mimic: add --mimic.")
    if shard_size is not None:
        Export(shard_size)
        if not is_export(str(output)):
            raise UsageError("--shard-size is for writing shards: give -o a folder, with / at its end.")


def _start(run: Run, scope: Scope) -> Sieve:
    """Where a pool has images, a sample without one is a failed download, and no candidate."""
    images = sum(entry.images for entry in run.catalog.entries)
    candidates = scope.candidates(run, images=images > 0)
    sieve = Sieve(run, candidates, np.arange(len(candidates)))
    usable = in_scope = images or len(run.catalog)
    if scope.within is not None and run.catalog.path is not None:
        named = _follow(sieve, scope.within)
        in_scope = int(np.isin(named, run.catalog.with_images().rows).sum()) if images else len(named)
    sieve.count(len(run.catalog) - usable, "without an image")
    sieve.count(usable - in_scope, "outside --within")
    sieve.count(in_scope - len(candidates), "by --exclude")
    return sieve


def _follow(sieve: Sieve, within: Manifest) -> np.ndarray:
    """Take over the order and the scores of a manifest. Returns the catalog rows that it names."""
    run = sieve.run
    found = run.catalog.match(within, run.pool.root)
    places = np.zeros(len(run.catalog), np.int64)
    places[found.rows] = found.positions
    places = places[sieve.candidates.rows]
    sieve.order = stable_order(places)
    for name in NUMBERS.keys() & within.table.column_names:
        sieve.scores[name] = within.table[name].take(from_numpy(places))
    # A list of uids is sorted by chance, and a plain `--where` leaves the pool's order: neither is a ranking.
    if sieve.scores or (within.has_keys and (np.diff(places) < 0).any()):
        sieve.ordered_by = "the order of --within"
    return found.rows


def _rules(request: Request, sieve: Sieve) -> list[Rule]:
    """Scores come before the condition that reads them, and the budget comes last.

    Copies are sought among what the other rules leave, so that the one which stays has passed them.
    """
    request.budget.of(len(sieve.candidates))  # a budget of nothing fails now, not after the work
    known = {name.lower() for name in (*sieve.scores, *sieve.run.catalog.columns)}
    lacking = {name for name in (*MIMIC_SCORES, CLIP_SCORE) if request.mentions(name) and name not in known}
    rules: list[Rule] = []
    if request.mimic or lacking.intersection(MIMIC_SCORES) or request.votes:
        rules.append(MimicScores(mimic_steps(sieve.run, sieve.candidates), request.votes or VOTERS))
    if CLIP_SCORE in lacking:
        rules.append(ClipScores(clip_score_steps(sieve.run, sieve.candidates)))
    if request.where:
        condition = Condition(request.where)
        condition.check(sieve)
        rules.append(condition)
    if request.mimic:
        rules.append(Mimic(by_votes=not request.budget.given))
    rules += copy_rules(sieve, request.dedup, request.unlike)
    if request.budget.given:
        rules.append(Cut(request.budget))
    return rules


def _recipe(request: Request, scope: Scope) -> dict[str, Any]:
    return given(filter=request.describe(), within=scope.within and (dict(scope.within.recipe) or None))


def _finish(sieve: Sieve, recipe: dict[str, Any], output: PathLike | None, shard_size: int) -> Outcome:
    run, kept = sieve.run, from_numpy(sieve.order)
    run.report_rejects(0)
    manifest = make_manifest(run, sieve.candidates.rows[sieve.order], {}, recipe)
    table = manifest.table
    for name in NUMBERS:
        if name in sieve.scores:
            table = table.append_column(name, sieve.scores[name].take(kept))
    summary = {"candidates": len(sieve.candidates), "dropped": sieve.dropped, **sieve.summary}
    outcome = deliver(run, replace(manifest, table=table), output, shard_size, **summary)
    dropped = f" Dropped: {sieve.drops_in_words()}." if sieve.dropped else ""
    run.progress.say(f"Kept {len(kept):,} of {counted(len(run.catalog), 'sample')}.{dropped}")
    return outcome
