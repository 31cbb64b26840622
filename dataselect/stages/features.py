"""One vector per image from any model, and the check that images decode, both cached per shard."""

from collections.abc import Sequence
from dataclasses import dataclass

from dataselect.errors import BadSample
from dataselect.model_names import ModelSpec
from dataselect.stages.catalog import Selection
from dataselect.stages.extract import token_store
from dataselect.stages.run import Run
from dataselect.stages.store import Store, Worker, read_images
from dataselect.work.parts import Row
from dataselect.work.plan import Step
from dataselect.work.results import Result


@dataclass(frozen=True)
class Features:
    """Once `step` is made, `store.usable` masks the selection and `store.embeddings` gives those rows."""

    store: Store
    step: Step


def image_features(run: Run, model: ModelSpec, selection: Selection) -> Features:
    """`selection` holds only samples that have an image."""
    store = Store(run, Result("features", 1, model.identity), selection)

    def fill() -> None:
        from dataselect.stages.viewing import Viewer

        Viewer(run, model).fill(store, [token_store(run, model, selection)])

    return Features(store, store.step(fill, 2 * model.likely_shape()[1]))


def decodable(run: Run, selection: Selection) -> Features:
    """For a stage that shows images to no model, and still must leave out the broken ones."""
    store = Store(run, Result("decode", 1), selection)
    worker = Worker(read_images, _try_decoding, batch=64, threads=run.workers)
    return Features(store, store.step(lambda: store.fill(worker), row_bytes=20))


def _try_decoding(items: Sequence[Row]) -> list[Row]:
    from dataselect.pool.images import decode

    rows: list[Row] = []
    for item in items:
        try:
            decode(item["image"], 16)
            rows.append({"key": item["key"]})
        except BadSample as reason:
            rows.append({"key": item["key"], "reject": str(reason)})
    return rows
