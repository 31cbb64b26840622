"""One command's run: its pool, its work directory, and the making of what it lacks."""

import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dataselect.errors import DataselectError, counted
from dataselect.manifests.model import Manifest
from dataselect.pool.model import Annotations, Pool
from dataselect.progress import Progress, Silent
from dataselect.stages import finding
from dataselect.stages.catalog import Catalog
from dataselect.stages.guard import EarlyEnd
from dataselect.stages.guard import command as command
from dataselect.stages.indexing import Readers, foresee_pool, index_pool
from dataselect.stages.options import Options, Outcome, Source, check_options, paths
from dataselect.stages.overview import pool_facts, pool_in_words
from dataselect.threads import usable_cores
from dataselect.work.directory import Make, Work
from dataselect.work.memory import UNFINISHED, Memory
from dataselect.work.plan import Step, disk_in_words, missing, peak_disk
from dataselect.work.results import Result
from dataselect.work.sharing import Part
from dataselect.work.space import check_space

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Run:
    stage: str  # the command's own, which `--no-build` still allows
    options: Options
    work: Work
    pool: Pool
    catalog: Catalog
    memory: Memory | None  # None for a side pool, which is never remembered
    bad_shards: Mapping[str, str]
    facts: dict[str, Any] = field(default_factory=dict)  # grows into the summary

    def __getstate__(self) -> dict[str, Any]:
        """A copy on another machine has no terminal to report to."""
        return {**vars(self), "options": {**self.options, "progress": None}}

    @property
    def part(self) -> Part:
        return Part.parse(self.options.get("part") or "0/1")

    @property
    def progress(self) -> Progress:
        return self.options.get("progress") or Silent()

    @property
    def seed(self) -> int:
        return self.options.get("seed") or 0

    @property
    def workers(self) -> int:
        return self.options.get("workers") or usable_cores()

    def devices(self) -> list["torch.device"]:
        from dataselect.devices import find_devices

        return find_devices(self.options.get("device") or "auto")

    def remembered(self, stage: str) -> dict[str, Any]:
        """The settings of the stage's last successful run on this pool; empty if there was none."""
        return self.memory.settings(stage) if self.memory else {}

    def step(self, result: Result, make: Make, needs: Sequence[Step] = (), **details: Any) -> Step:
        """The step that builds a whole-pool result. `details` are further fields of `Step`."""
        build = functools.partial(self.work.build, result, make, self.progress)
        return Step(result, build, lambda: self.work.has(result), needs, **details)

    def folder(self, step: Step) -> Path:
        return self.work.folder(step.result)

    def make(self, *steps: Step) -> None:
        """Say what the steps lack, make it, and remember their settings. A dry run ends here."""
        plan = missing(steps)
        self._refuse_building(plan)
        if plan and self.options.get("part"):
            self._make_part([step for step in plan if step.divisible])
        self._announce(plan)
        if self._too_many_bad():  # the good shards' work is done and kept before the command fails
            while plan and not plan[-1].shards:
                plan.pop()
        for step in plan:
            self._make(step)
            self._record(step, step.stage)
        self._refuse_bad_shards()
        for step in missing(steps, everything=True):
            self._record(step, step.stage)

    def _make(self, step: Step) -> None:
        self._record(step, step.stage + UNFINISHED)
        started = time.monotonic()
        step.make()
        self.facts.setdefault("made", {})[step.stage] = round(time.monotonic() - started, 2)

    def _make_part(self, steps: Sequence[Step]) -> None:
        """Do this part's shards, and end the command."""
        self._announce(steps)
        for step in steps:
            self._make(step)
            if step.done():
                self._record(step, step.stage)
        self._refuse_bad_shards()
        self.progress.say(f"Part {self.part} is done.")
        folder = self.work.path / steps[0].stage if steps else self.work.path
        raise EarlyEnd(self.outcome(folder, part=str(self.part)))

    def await_nodes(self, done: Callable[[], bool]) -> None:
        """A network file system may show another machine's new files up to a minute late."""
        for pause in (0, 1, 2, 4, 8, 16, 32):
            time.sleep(pause)
            if done():
                return
        raise DataselectError(f"What the Ray nodes wrote is not in {self.work.path}; give a shared --work.")

    def beside(self, source: Source, **annotations: Any) -> "Run":
        """This run over another pool, such as a test set. `annotations` are fields of `Annotations`."""
        pool = finding.find_pool(self.work, paths(source), (), {})
        side = _look(self.stage, self.options, self.work, pool, None, Annotations(**annotations))
        if side.bad_shards:  # --max-bad-shards is about the pool: a smaller test set would change the score
            raise DataselectError(f"In {pool.root}: {next(iter(side.bad_shards.values()))}")
        return replace(side, options=self.options.copy())

    def report_rejects(self, undecodable: int) -> None:
        """Count and mention the samples that were left out, at indexing or when they were decoded."""
        self.facts["rejected"] = count = self.catalog.summary.get("rejects", 0) + undecodable
        if count:
            self.progress.say(f"Left out {counted(count, 'unusable sample')}; `dataselect status` says why.")

    def outcome(self, path: Path | str | None, manifest: Manifest | None = None, **summary: Any) -> Outcome:
        shown = None if path is None else str(path)
        return Outcome(
            shown, {"command": self.stage, "path": shown, "made": {}, **self.facts, **summary}, manifest
        )

    def _refuse_building(self, plan: Sequence[Step]) -> None:
        option = "--part" if self.options.get("part") else "--no-build"
        if option == "--part" and self.stage != "filter":  # whose parts export, and need the whole selection
            plan = [step for step in plan if not step.divisible]
        lacking = dict.fromkeys(step.stage for step in plan if step.stage != self.stage)
        if lacking and (option == "--part" or self.options.get("no_build")):
            raise DataselectError(
                f"{self.stage} lacks the results of {', '.join(lacking)}, and {option} "
                f"forbids making them; make them first, or drop {option}."
            )

    def _announce(self, plan: Sequence[Step]) -> None:
        lines: list[dict[str, Any]] = [
            {
                "stage": step.stage,
                "bytes": step.disk(),
                "temporary_bytes": step.temporary_disk(),
                "why": self._why(step),
            }
            for step in plan
        ]
        if self.options.get("dry_run"):
            raise EarlyEnd(self.outcome(None, plan=lines))
        if plan:
            known = (line for step, line in zip(plan, lines, strict=True) if not step.guessed)
            check_space(self.work.path, peak_disk(known))
            stages = ", ".join(step.stage for step in plan)
            self.progress.say(f"To make: {stages} ({disk_in_words(lines, f'in {self.work.path}')}).")
        for line in lines:
            if line["why"]:
                self.progress.say(f"Making {line['stage']} again: {line['why']}.")

    def _why(self, step: Step) -> str | None:
        earlier = self.memory.records.get(step.stage) if self.memory else None
        return ", ".join(step.result.changes_since(earlier["result"])) or None if earlier else None

    def _record(self, step: Step, name: str) -> None:
        if self.memory is None:
            return
        record = {
            "settings": step.settings,
            "result": step.result.description,
            "results": [result.name for result in (step.result, *(step.shards() if step.shards else ()))],
            "needs": {needed.stage: needed.result.name for needed in step.needs},
            "catalog": None if step.lasting else self.catalog.results[0].name,
        }
        self.memory.write(name, record)
        if name == step.stage:
            self.memory.forget(name + UNFINISHED)

    def _too_many_bad(self) -> bool:
        return len(self.bad_shards) > (self.options.get("max_bad_shards") or 0)

    def _refuse_bad_shards(self) -> None:
        if self._too_many_bad():
            count, first = len(self.bad_shards), next(iter(self.bad_shards.values())).rstrip(".")
            others = f" ({counted(count - 1, 'more shard')} failed too)" if count > 1 else ""
            raise DataselectError(f"{first}{others}, or go on without it with --max-bad-shards {count}.")


@contextmanager
def open_run(
    stage: str, source: Source, options: Options, manifests: Sequence[Manifest] = ()
) -> Iterator[Run]:
    """Find the pool, index what is new in it, and hold the work directory against `clean`."""
    check_options(options)
    work = Work(options.get("work"))
    pool = finding.find_pool(work, paths(source), manifests, options)
    with nullcontext() if options.get("dry_run") else work.enter(options.get("progress") or Silent()):
        memory = finding.recall(work, pool)
        if not options.get("allow_missing"):
            finding.refuse_vanished(memory, pool)
        annotations = finding.resolve_annotations(memory, options)
        run = _look(stage, options, work, pool, memory, annotations)
        if not options.get("dry_run"):
            finding.remember_pool(memory, pool, annotations, run.catalog)
        yield run


def _look(
    stage: str, options: Options, work: Work, pool: Pool, memory: Memory | None, annotations: Annotations
) -> Run:
    if not pool.shards:
        raise DataselectError(
            f"Every shard in {pool.root} is still being written or under --min-age; try later."
        )
    run = Run(stage, options, work, pool, Catalog((), None), memory, {})
    if options.get("dry_run"):
        found = foresee_pool(work, pool, annotations)
    else:
        found = index_pool(work, pool, annotations, Readers(run.workers, options.get("ray"), run.progress))
    run = replace(run, catalog=found.catalog, bad_shards=found.bad)
    run.facts.update(pool_facts(pool, found))
    for line in pool_in_words(pool, found, memory.pool if memory else {}):
        run.progress.say(line)
    if memory and not run._too_many_bad():
        for reason in found.bad.values():
            run.progress.say(f"Left out: {reason}")
    if not len(run.catalog):
        run._refuse_bad_shards()
        raise DataselectError(f"The shards in {pool.root} hold no samples; check SOURCE.")
    return run
