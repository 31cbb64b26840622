"""The pass that shows images to a backbone, shared by every stage that needs one."""

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dataselect.backbones import Backbone
from dataselect.devices import torch_threads
from dataselect.errors import BadSample, UsageError
from dataselect.model_names import ModelSpec
from dataselect.pool.images import decode
from dataselect.stages.catalog import Entry
from dataselect.stages.run import Run
from dataselect.stages.store import Store, Worker, read_images
from dataselect.work.parts import Row, read_rows

CPU_BATCH = 4  # a core's activations stay in its cache
GPU_BATCH = 128

Describe = Callable[[Tensor], Sequence[Row]]
"""From patch tokens in bf16 [images, patches, width], a stage's columns for each image."""


class Viewer:
    """Gives each image an `embedding` and, if there is a `describe`, that function's columns."""

    def __init__(self, run: Run, spec: ModelSpec, describe: Describe | None = None) -> None:
        self._spec, self._devices, self._describe = spec, run.devices(), describe
        self._batch = CPU_BATCH if self._devices[0].type == "cpu" else GPU_BATCH
        self._backbones: list[Backbone] = []
        self._turn = itertools.count()
        # Threads decode side by side, but only one at a time holds activations on an accelerator.
        self._gates: list[Any] = [
            nullcontext() if each.type == "cpu" else threading.Lock() for each in self._devices
        ]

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

    def _compute(self, items: Sequence[Row]) -> list[Row]:
        rows = [self._decoded(item) for item in items]
        replica = next(self._turn) % len(self._devices)
        with self._gates[replica], torch.inference_mode():
            if fresh := [row for row in rows if "pixels" in row]:
                self._show(self._backbones[replica], fresh)
            if self._describe and (usable := [row for row in rows if "reject" not in row]):
                tokens = torch.stack([self._tokens(row).to(self._devices[replica]) for row in usable])
                for row, columns in zip(usable, self._describe(tokens), strict=True):
                    row.update(columns)
        return list(rows)

    def _decoded(self, item: Row) -> dict[str, Any]:
        if "image" not in item:
            return dict(item)
        try:
            return {"key": item["key"], "pixels": decode(item["image"], self._backbones[0].size)}
        except BadSample as reason:
            return {"key": item["key"], "reject": str(reason)}

    def _show(self, backbone: Backbone, rows: Sequence[dict[str, Any]]) -> None:
        # Kernels round differently for different shapes, so every batch has the same one.
        images = np.zeros((self._batch, backbone.size, backbone.size, 3), np.uint8)
        images[: len(rows)] = [row.pop("pixels") for row in rows]
        if self._describe:
            tokens, embeddings = backbone.look(images)
            for row, patches in zip(rows, tokens, strict=False):
                row["tokens"] = patches
        else:
            embeddings = backbone.embed(images)
        for row, embedding in zip(rows, embeddings.half().cpu().numpy(), strict=False):
            row["embedding"] = embedding

    @staticmethod
    def _tokens(row: dict[str, Any]) -> Tensor:
        tokens = row.pop("tokens")
        if isinstance(tokens, Tensor):
            return tokens
        return torch.from_numpy(tokens).view(torch.bfloat16).reshape(int(row.pop("patches")[0]), -1)
