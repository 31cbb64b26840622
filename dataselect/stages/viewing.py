"""The pass that shows images to a backbone, shared by every stage that needs one."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dataselect.backbones import Backbone
from dataselect.devices import torch_threads
from dataselect.errors import UsageError
from dataselect.model_names import ModelSpec
from dataselect.pixels import squares
from dataselect.stages.catalog import Entry
from dataselect.stages.run import Run
from dataselect.stages.store import Store, Worker, read_images
from dataselect.streams import send, turn_on
from dataselect.work.parts import Row, read_rows

CPU_BATCH = 4  # a core's activations stay in its cache
GPU_BATCH, GPU_PATCHES = 256, 65_536  # the most of either

Describe = Callable[[Tensor], Sequence[Row]]
"""From patch tokens in bf16 [images, patches, width], a stage's columns for each image."""


class Viewer:
    """Gives each image an `embedding` and, if there is a `describe`, that function's columns."""

    def __init__(self, run: Run, spec: ModelSpec, describe: Describe | None = None) -> None:
        self._spec, self._devices, self._describe = spec, run.devices(), describe
        on_gpu = min(max(GPU_PATCHES // spec.likely_shape()[0], 1), GPU_BATCH)
        self._batch = CPU_BATCH if self._devices[0].type == "cpu" else on_gpu
        self._backbones: list[Backbone] = []
        self._turn = itertools.count()

    def fill(self, store: Store, earlier: Sequence[Store] = (), name: str | None = None) -> None:
        """An image that one of the `earlier` stores has seen does not go through the backbone again."""
        columns = ["embedding", "tokens", "patches"] if self._describe else ["embedding"]

        def inputs(entry: Entry, keys: list[str]) -> Iterator[Row]:
            unseen = set(keys)
            for other in earlier:
                for row in read_rows(other.folder(entry), list(unseen), columns):
                    unseen.remove(row["key"])
                    yield row
            if unseen:
                self._load()
                yield from read_images(entry, unseen)

        # Each thread decodes and computes whole batches, which keeps a CPU busier than threads within an
        # operator do, and makes the result the same for any number of workers.
        with torch_threads(1):
            store.fill(Worker(inputs, self._compute, self._batch, store.run.workers), name=name)

    def token_shape(self) -> tuple[int, int]:
        """Patches and width."""
        backbone = self._load()
        tokens, _ = backbone.look(np.zeros((1, backbone.size, backbone.size, 3), np.uint8))
        return tokens.shape[1], tokens.shape[2]

    def _load(self) -> Backbone:
        if not self._backbones:
            self._backbones = [Backbone.load(self._spec, device) for device in self._devices]
        if self._describe and not self._backbones[0].has_patches:
            raise UsageError(
                f"{self._spec.name} is no vision transformer, so it has no patches; use another --backbone."
            )
        return self._backbones[0]

    @torch.inference_mode()
    def _compute(self, items: Sequence[Row]) -> list[Row]:
        rows, replica = [dict(item) for item in items], next(self._turn) % len(self._devices)
        device, stored = self._devices[replica], [row for row in rows if "image" not in row]
        if len(stored) < len(rows):
            self._show(self._backbones[replica], rows)
        if self._describe and stored:
            tokens = send(torch.stack(list(map(_stored_tokens, stored))), device)
            with turn_on(device):
                self._add_columns(stored, tokens)
        return list(rows)

    def _show(self, backbone: Backbone, rows: Sequence[dict[str, Any]]) -> None:
        """Kernels round differently for different shapes, so every batch is padded to the same one."""
        files = {at: row.pop("image") for at, row in enumerate(rows) if "image" in row}
        pixels, rejects = squares(files, self._batch, backbone.size, backbone.device)
        for at, reason in rejects.items():
            rows[at]["reject"] = reason
        if not (shown := [at for at in files if at not in rejects]):
            return
        with turn_on(backbone.device):
            if self._describe:
                tokens, embeddings = backbone.look(pixels)
                self._add_columns([rows[at] for at in shown], tokens[shown])
            else:
                embeddings = backbone.embed(pixels)
            for at, embedding in zip(shown, embeddings.half().cpu().numpy()[shown], strict=True):
                rows[at]["embedding"] = embedding

    def _add_columns(self, rows: Sequence[dict[str, Any]], tokens: Tensor) -> None:
        assert self._describe
        for row, columns in zip(rows, self._describe(tokens), strict=True):
            row.update(columns)


def _stored_tokens(row: dict[str, Any]) -> Tensor:
    return torch.from_numpy(row.pop("tokens")).view(torch.bfloat16).reshape(int(row.pop("patches")[0]), -1)
