"""One vector per caption, or per sample out of a column, cached per shard as images' are."""

import io
import json
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from dataselect.errors import BadSample, DataselectError, UsageError
from dataselect.model_names import ModelSpec
from dataselect.pool.model import Sample
from dataselect.stages.catalog import Entry, Selection
from dataselect.stages.features import Features
from dataselect.stages.run import Run
from dataselect.stages.store import Store, Worker
from dataselect.work.parts import Row
from dataselect.work.results import Result, digest
from dataselect.work.scratch import Scratch

if TYPE_CHECKING:
    from dataselect.text_encoders import TextEncoder

MAX_WIDTH = 8192
TEXTS_PER_BATCH = 256
VECTOR_BYTES = 1024  # for disk estimates


def load_text_encoder(run: Run, model: ModelSpec, clip: bool) -> "TextEncoder":
    from dataselect.backbones import is_open_clip
    from dataselect.text_encoders import ClipText, HuggingFaceText, TextEncoder

    if clip and not is_open_clip(model):
        raise UsageError(f"{model.name} has no text tower for captions; use a --model such as clip-b32.")
    return TextEncoder(ClipText(model) if clip else HuggingFaceText(model), run.devices()[0])


def text_features(run: Run, model: ModelSpec, selection: Selection, clip: bool) -> Features:
    """Of the captions, by a CLIP model's text tower or else a Hugging Face encoder."""
    contents = _caption_digests(run)
    family = Result("text-features", 1, {"model": model.identity["backbone"]})
    store = Store(run, family, selection, lambda entry: contents[entry.shard.unit], of_images=False)

    def fill() -> None:
        from dataselect.devices import torch_threads

        encoder, table = load_text_encoder(run, model, clip), run.catalog.table(["key", "caption"])

        def inputs(entry: Entry, keys: list[str]) -> Iterator[Row]:
            captions = dict(zip(*table.slice(entry.start, entry.samples).to_pydict().values(), strict=True))
            return ({"key": key, "text": captions[key]} for key in keys)

        with torch_threads(1):
            store.fill(Worker(inputs, _Embedder(encoder), TEXTS_PER_BATCH, run.workers), "texts")

    return Features(store, store.step(fill, VECTOR_BYTES))


class _Embedder:
    def __init__(self, encoder: "TextEncoder") -> None:
        self._encoder, self._tokenizing = encoder, threading.Lock()

    def __call__(self, items: Sequence[Row]) -> list[Row]:
        with self._tokenizing:  # a Hugging Face tokenizer changes its own settings on every call
            tokens = self._encoder.tower.tokenize([item["text"] for item in items])
        vectors = self._encoder.embed(tokens).half().cpu().numpy()
        return [
            {"key": item["key"], "embedding": vector} for item, vector in zip(items, vectors, strict=True)
        ]


def _caption_digests(run: Run) -> dict[str, str]:
    """Per shard, of its keys and captions, so that neither a new label nor a new shard repeats any work."""

    def make(scratch: Scratch) -> dict[str, str]:
        table = run.catalog.table(["key", "caption"])
        return {
            entry.shard.unit: digest(table.slice(entry.start, entry.samples).to_pydict())
            for entry in run.catalog.entries
        }

    if run.catalog.path is None:
        return {entry.shard.unit: entry.digest for entry in run.catalog.entries}
    result = Result("caption-digests", 1, inputs={"catalog": run.catalog.results[0].fingerprint})
    if not run.work.has(result) and run.options.get("dry_run"):
        return make(Scratch(run.work.path))
    run.work.build(result, make, run.progress)
    return run.work.summary(result)


def column_features(run: Run, column: str, selection: Selection) -> Features:
    """The vectors that the samples bring: a Parquet list column, a `COLUMN.npy` member, or a JSON field."""
    family = Result("vectors", 1, {"column": column})
    # A shard's digest covers its images alone, so here its index, which follows its stamp, stands for it.
    store = Store(run, family, selection, lambda entry: Path(entry.index).parent.name, of_images=False)
    widths: set[int] = set()

    def inputs(entry: Entry, keys: list[str]) -> Iterator[Row]:
        from dataselect.pool.reading import read

        for sample in read(entry.shard, set(keys)):
            try:
                vector = _unit_vector(_field(sample, column))
            except BadSample as reason:
                yield {"key": sample.key, "reject": f"its {column} {reason}"}
                continue
            widths.add(len(vector))
            check_widths(widths, column)
            yield {"key": sample.key, "embedding": vector}

    return Features(
        store, store.step(lambda: store.fill(Worker(inputs, list, 1024, 1), "vectors"), VECTOR_BYTES)
    )


def check_widths(widths: set[int], column: str) -> None:
    if len(widths) > 1:
        raise DataselectError(
            f"The vectors in {column} have both {min(widths)} and {max(widths)} numbers; make them equal."
        )
    if not 2 <= max(widths) <= MAX_WIDTH:
        raise DataselectError(
            f"The vectors in {column} have length {max(widths):,}; --embeddings takes 2 to {MAX_WIDTH:,}."
        )


def _field(sample: Sample, column: str) -> Any:
    fields = {name.lower(): value for name, value in sample.fields.items()}
    value = fields.get(column.lower(), fields.get(f"{column.lower()}.npy"))
    try:
        if isinstance(value, bytes):
            return np.lib.format.read_array(io.BytesIO(value), allow_pickle=False)
        if value is None and isinstance(fields.get("json"), bytes):
            value = json.loads(fields["json"]).get(column)
    except (ValueError, AttributeError, MemoryError, RecursionError):
        raise BadSample("cannot be read") from None
    if value is None:
        raise BadSample("is missing; --embeddings names a column of vectors in the shards")
    return value


def _unit_vector(value: Any) -> np.ndarray:
    """Unit length first, so that float16 holds vectors of any scale."""
    try:
        vector = np.atleast_1d(np.asarray(value, np.float64).squeeze())
    except (ValueError, TypeError):
        raise BadSample("is not a list of numbers") from None
    if vector.ndim != 1:
        raise BadSample("is not one vector")
    if not 0 < (length := np.linalg.norm(vector)) < np.inf:
        raise BadSample("is all zeros or not finite")
    return (vector / length).astype(np.float16)
