"""`extract`: patch tokens of a bounded sample of the pool, for training an SAE."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dataselect.arrays import Allocate
from dataselect.model_names import DEFAULT_BACKBONE, SHORT_NAMES, ModelSpec
from dataselect.stages.catalog import Selection
from dataselect.stages.choosing import Scope
from dataselect.stages.options import Options, Outcome, PathLike, Source, given
from dataselect.stages.recipe import ExtractSettings
from dataselect.stages.run import Run, command, open_run
from dataselect.stages.store import Store
from dataselect.work.inventory import disk_used
from dataselect.work.parts import Row, block, read_parts, stored_keys
from dataselect.work.plan import Step
from dataselect.work.results import Result, digest
from dataselect.work.scratch import Scratch
from dataselect.work.space import check_space

if TYPE_CHECKING:
    from torch import Tensor

SAMPLE = "sample.parquet"
SPREAD = 8  # the sample is drawn from shards that hold this many times its size, not from all


@command
def extract(
    source: Source = (),
    *,
    backbone: PathLike = DEFAULT_BACKBONE,
    image_size: int | None = None,
    tokens: int | None = None,
    **options: Unpack[Options],
) -> Outcome:
    """Store patch tokens of a sample of the pool. Later commands keep this backbone."""
    settings = ExtractSettings.parse(backbone, image_size, **given(tokens=tokens, seed=options.get("seed")))
    with open_run("extract", source, options) as run:
        step = extract_step(run, settings)
        run.make(step)
        summary = run.work.summary(step.result)
        run.report_rejects(summary["rejected"])
        return run.outcome(
            run.folder(step), **{name: summary[name] for name in ("images", "patches", "width")}
        )


def token_family(settings: Mapping[str, Any]) -> Result:
    """`settings` are a model's identity, or those of a result that holds it."""
    return Result("tokens", 1, {name: settings[name] for name in ("backbone", "image_size")})


def token_store(run: Run, model: ModelSpec, selection: Selection) -> Store:
    return Store(run, token_family(model.identity), selection)


def extract_step(run: Run, settings: ExtractSettings, fresh: bool = False) -> Step:
    """The remembered sample while it still stands for the pool, unless a `fresh` one is asked for."""
    described = {**settings.model.identity, "tokens": settings.tokens, "seed": settings.seed}
    earlier = run.memory.records.get("extract") if run.memory and not fresh else None
    result = Result(
        "extract", 1, described, {"pool": digest([entry.digest for entry in run.catalog.entries])}
    )
    if earlier and earlier["result"]["settings"] == described:
        remembered = Result(**earlier["result"])
        if run.work.has(remembered) and _stays(run, run.work.summary(remembered)):
            result = remembered
    sample = TokenSample(run, settings, result)
    return Step(
        result,
        sample.make,
        sample.is_stored,
        (),
        asdict(settings),
        sample.lacking_disk,
        guessed=settings.model.name not in SHORT_NAMES,
        shards=sample.results,
        lasting=True,
        size=sample.disk,
    )


def _stays(run: Run, summary: Mapping[str, Any]) -> bool:
    sampled = set(summary["shards"])
    images = [entry.images for entry in run.catalog.entries if entry.digest in sampled]
    if summary["full"]:
        return bool(images)
    return 4 * sum(images) >= sum(entry.images for entry in run.catalog.entries)


@dataclass(frozen=True)
class TokenSample:
    """The sampled images. Their tokens are stored per shard, where `encode` finds them too."""

    run: Run
    settings: ExtractSettings
    result: Result

    def _of_shard(self, content: str) -> Result:
        return token_family(self.result.settings).of_shard(content)

    def results(self) -> list[Result]:
        """The per-shard results that hold, or may come to hold, the sample's tokens."""
        contents = [entry.digest for entry in self.run.catalog.entries]
        if self.run.work.has(self.result):
            contents = self.run.work.summary(self.result)["shards"]
        return [self._of_shard(content) for content in contents]

    def is_stored(self) -> bool:
        work = self.run.work
        return work.has(self.result) and all(  # `clean --tokens` leaves the list of the sample
            stored_keys(work.folder(self._of_shard(content))).keys() >= set(keys)
            for _, content, keys in self._by_shard()
        )

    def disk(self, shape: tuple[int, int] | None = None) -> int:
        patches, width = shape or self.settings.model.likely_shape()
        return 2 * width * min(self.settings.tokens, patches * len(self.run.catalog))

    def lacking_disk(self, shape: tuple[int, int] | None = None) -> int:
        """Less what an interrupted run has stored, or the disk check would refuse to carry on."""
        return max(
            0, self.disk(shape) - sum(disk_used(self.run.work.folder(each)) for each in self.results())
        )

    def make(self) -> None:
        from dataselect.stages.viewing import Viewer

        viewer = Viewer(self.run, self.settings.model, _token_columns)
        patches, width = viewer.token_shape()
        check_space(self.run.work.path, self.lacking_disk((patches, width)))
        pool = Scope().candidates(self.run)
        wanted = math.ceil(self.settings.tokens / patches)
        store = token_store(self.run, self.settings.model, _draw(pool, wanted, self.settings.seed))
        viewer.fill(store, name="extract")

        def write(scratch: Scratch) -> dict[str, Any]:
            sampled = list(store.selection.only(store.usable).by_shard())
            rows = [
                (entry.shard.name, key, entry.digest) for entry, rows in sampled for key in entry.keys(rows)
            ]
            with scratch.file(SAMPLE) as path:
                pq.write_table(pa.table(list(zip(*rows, strict=True)), ["shard", "key", "digest"]), path)
            shards = sorted({entry.digest for entry, _ in sampled})
            sizes = {
                "images": len(rows),
                "patches": patches,
                "width": width,
                "rejected": len(store.selection) - len(rows),
            }
            return {**sizes, "full": wanted <= len(pool), "shards": shards}

        self.run.work.build(self.result, write, self.run.progress)

    def tokens(self, allocate: Allocate) -> np.ndarray:
        """The bits of bf16 as int16 [images, patches, width]."""
        summary = self.run.work.summary(self.result)
        tokens = allocate((summary["images"], summary["patches"], summary["width"]), np.int16)
        for start, content, keys in self._by_shard():
            folder = self.run.work.folder(self._of_shard(content))
            for positions, table in read_parts(folder, keys, ["tokens"]):
                tokens[start + positions] = (
                    block(table["tokens"]).view(np.int16).reshape(-1, *tokens.shape[1:])
                )
        return tokens

    def _by_shard(self) -> Iterator[tuple[int, str, list[str]]]:
        """Per shard of the sample: its first image's position, its digest and its keys."""
        rows = pq.read_table(self.run.work.folder(self.result) / SAMPLE).to_pydict()
        shards = list(zip(rows["shard"], rows["digest"], strict=True))
        starts = [row for row, shard in enumerate(shards) if row == 0 or shard != shards[row - 1]]
        for start, end in zip(starts, [*starts[1:], len(shards)], strict=True):
            yield start, shards[start][1], rows["key"][start:end]


def _draw(pool: Selection, wanted: int, seed: int) -> Selection:
    if wanted >= len(pool):
        return pool
    generator = np.random.default_rng(seed)
    shards = [entry.start + rows for entry, rows in pool.by_shard()]
    order = generator.permutation(len(shards))
    enough = np.searchsorted(np.cumsum([len(shards[index]) for index in order]), SPREAD * wanted) + 1
    rows = np.concatenate([shards[index] for index in order[:enough]])
    return Selection(pool.catalog, np.sort(generator.choice(rows, wanted, replace=False)))


def _token_columns(tokens: "Tensor") -> Sequence[Row]:
    import torch

    patches = np.array([tokens.shape[1]], np.int32)
    return [
        {"tokens": image.tobytes(), "patches": patches} for image in tokens.view(torch.int16).cpu().numpy()
    ]
