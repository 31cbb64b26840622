"""The whole networks of `--train all` and `scratch`, and the stream of images or texts that feeds them."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dataselect.arrays import Allocate
from dataselect.backbones import ClipTower, Tower, clip_name, load_clip, load_tower, normalise
from dataselect.devices import fast_dtype
from dataselect.mimic.batches import Batches, Load, even_runs
from dataselect.mimic.features import blocks
from dataselect.mimic.learners import Encode
from dataselect.stages.image_batches import FOLDER_RUN, decoded_batches, run_length, window_rows
from dataselect.stages.mimic_inputs import Inputs
from dataselect.text_encoders import ClipText, HuggingFaceText, TextTower

EMBEDDING_BATCH = 32


@dataclass(frozen=True)
class Network:
    """It has an image tower, a text tower, or both."""

    module: nn.Module
    images: Tower | None
    texts: TextTower | None

    @classmethod
    def load(cls, inputs: Inputs, device: torch.device) -> "Network":
        """With its pretrained weights, in float32."""
        images: Tower
        if inputs.of_texts:
            texts = HuggingFaceText(inputs.model)
            return cls(texts.module.to(device), None, texts)
        if inputs.captions:
            clip = load_clip(inputs.model).to(device)
            return cls(clip, ClipTower(clip), ClipText(inputs.model, clip))
        images = load_tower(inputs.model)
        # Under `visual`, its layers have the names that they have in open_clip's checkpoints.
        module = nn.ModuleDict({"visual": images.module}) if isinstance(images, ClipTower) else images.module
        return cls(module.to(device), images, None)

    @property
    def encoders(self) -> list[Encode]:
        """Of a batch's inputs and, where those are captions, of its targets."""
        return [mixed_precision(tower.embed) for tower in (self.images, self.texts) if tower]

    def last_mlp_layer(self) -> str:
        """Of the image tower: the layer that the paper scores CLIP by."""
        layers = [name for name, layer in self.module.named_modules() if isinstance(layer, nn.Linear)]
        visual = [name for name in layers if name.startswith("visual.")] or layers
        return ([name for name in visual if ".mlp." in name] or visual)[-1]

    def forget(self, inputs: Inputs) -> None:
        """Take the random weights that the model's own library starts from."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(inputs.settings.seed)
            fresh = self._untrained(inputs).state_dict()
        self.module.load_state_dict({name: fresh[name] for name in self.module.state_dict()})

    def _untrained(self, inputs: Inputs) -> Any:
        if self.images is None:
            return type(self.module)(self.module.config)  # type: ignore[arg-type]
        if isinstance(self.images, ClipTower):
            import open_clip

            name, size = clip_name(inputs.model)[0], inputs.model.image_size
            return open_clip.create_model(
                name, load_weights=False, force_image_size=size, pretrained_text=False
            )
        import timm

        name = inputs.model.full_name
        module: Any = timm.create_model(f"local-dir:{name}" if os.path.isabs(name) else name, num_classes=0)
        if hasattr(module, "set_input_size"):
            module.set_input_size(img_size=(self.images.size,) * 2)
        return module


def mixed_precision(embed: Encode) -> Encode:
    def encode(batch: Tensor) -> Tensor:
        enabled = fast_dtype(batch.device) == torch.bfloat16
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=enabled, cache_enabled=False):
            return embed(batch).float()

    return encode


@dataclass(frozen=True)
class Stream:
    """A pool's samples as a network takes them."""

    inputs: Inputs
    network: Network
    labels: np.ndarray | None
    device: torch.device

    def batches(self, size: int) -> Batches:
        samples, settings = self.inputs.samples, self.inputs.settings
        window = window_rows(samples.catalog)
        run = run_length(samples.catalog) if self.network.images else FOLDER_RUN
        return Batches(
            even_runs(len(samples), run), self._loader(), size, settings.epochs, settings.seed, window
        )

    @torch.no_grad()
    def embeddings(self, allocate: Allocate) -> list[np.ndarray]:
        """Every sample through each of the network's towers, once and in order."""
        count, load, found = len(self.inputs.samples), self._loader(), list[np.ndarray]()
        self.network.module.eval()
        with self.inputs.run.progress.task("reference", count, "samples") as advance:
            for block in blocks(count, window_rows(self.inputs.run.catalog)):
                window = [
                    np.arange(block.start, block.stop)[part]
                    for part in blocks(block.stop - block.start, EMBEDDING_BATCH)
                ]
                for rows, sides in zip(window, load(window), strict=True):
                    vectors = [
                        F.normalize(encode(side))
                        for encode, side in zip(self.network.encoders, sides, strict=False)
                    ]
                    found = found or [allocate((count, side.shape[1]), np.float16) for side in vectors]
                    for array, side in zip(found, vectors, strict=True):
                        array[rows] = side.cpu().numpy()
                    advance(len(rows))
        return found

    def _loader(self) -> Load:
        samples, texts = self.inputs.samples, self.network.texts
        captions = samples.table(["caption"])["caption"] if texts else None

        def load(window: list[np.ndarray]) -> Iterator[tuple[Tensor, Tensor]]:
            pictures = self._pictures(window)
            for rows in window:
                sides = [next(pictures)] if self.network.images else []
                if texts and captions is not None:
                    sides.append(texts.tokenize([captions[row].as_py() for row in rows.tolist()]))
                if self.labels is not None:
                    sides.append(torch.from_numpy(self.labels[rows]).long())
                yield sides[0].to(self.device), sides[1].to(self.device)

        return load

    def _pictures(self, window: list[np.ndarray]) -> Iterator[Tensor]:
        tower, run = self.network.images, self.inputs.run
        assert tower is not None
        for images in decoded_batches(self.inputs.samples, window, tower.size, run.workers):
            yield normalise(tower, torch.from_numpy(images).to(self.device))
