"""Making the reference that `--reference` names, for one pool."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn

from dataselect.arrays import Allocate
from dataselect.backbones import is_open_clip
from dataselect.errors import DataselectError
from dataselect.mimic import ranks
from dataselect.mimic import reference as references
from dataselect.mimic.features import Standardiser
from dataselect.mimic.learners import linear_head
from dataselect.mimic.reference import Reference
from dataselect.stages.mimic_inputs import Classes
from dataselect.stages.mimic_train import Training
from dataselect.stages.mimic_vectors import load_text_encoder
from dataselect.stages.mimic_weights import SavedModel
from dataselect.work.results import Result, digest
from dataselect.work.scratch import Scratch

WEIGHTS = "weights.safetensors"
POSTERIOR = "posterior.parquet"
PROMPT = "a photo of a {}."


@dataclass(frozen=True, eq=False)
class Problem:
    """A pool's arrays, each loaded when it is first needed, and the reference fitted to them."""

    training: Training
    device: torch.device
    allocate: Allocate

    @cached_property
    def classes(self) -> Classes | None:
        if self.training.inputs.captions:
            return None
        classes = Classes.of(self.training.inputs.samples)
        if len(classes.labels) < 2:
            raise DataselectError(
                f"Every sample has the label {classes.labels[0]!r}, so none stands out; check --label."
            )
        return classes

    @cached_property
    def saved(self) -> SavedModel | None:
        settings = self.training.settings
        return SavedModel.read(settings.reference) if settings.has_checkpoint else None

    def _refuse_network_for_a_head(self) -> None:
        if (saved := self.saved) and saved.network and self.training.settings.train == "head":
            raise DataselectError(
                f"{saved.path} holds {next(iter(saved.network))}, and --train head reads only "
                "head.weight and head.bias; use --train all or scratch for a whole network."
            )

    @cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """The samples' embeddings, and their classes or their captions' embeddings."""
        inputs = self.training.inputs
        return inputs.vectors(self.allocate), self.classes.ids if self.classes else inputs.caption_vectors(
            self.allocate
        )

    def reference(self) -> tuple[Standardiser, Reference]:
        run = self.training.run
        self._refuse_network_for_a_head()
        with ranks.alone():
            folder = run.work.build(self.training.reference, self._make, run.progress)
        tensors = load_file(folder / WEIGHTS, str(self.device))
        standardiser = Standardiser(len(tensors["mean"]))
        standardiser.mean, standardiser.std = tensors["mean"], tensors["std"]
        right = pq.read_table(folder / POSTERIOR)["right"].to_numpy()
        return standardiser, Reference(linear_head(tensors["weight"], tensors["bias"]), right)

    def _make(self, scratch: Scratch) -> dict[str, Any]:
        settings = self.training.settings
        vectors, targets = self._as_the_reference_sees_them()
        standardiser = Standardiser.fit(vectors, self.device)
        fit = references.classifier_reference if self.classes else references.matcher_reference
        refit = settings.reference == "fitted"
        made = fit(
            vectors,
            targets,
            standardiser,
            self._opinion(standardiser),
            refit,
            settings.seed,
            self.training.run.progress,
        )
        _save(scratch, made.head.state_dict() | standardiser.state_dict())
        with scratch.file(POSTERIOR) as path:
            pq.write_table(pa.table({"right": made.right}), path)
        return {"samples": len(vectors)}

    def _as_the_reference_sees_them(self) -> tuple[np.ndarray, np.ndarray]:
        if not (self.saved and self.saved.network):
            return self.arrays
        from dataselect.stages.mimic_networks import Network, Stream

        inputs, labels = self.training.inputs, self.classes.ids if self.classes else None
        network = Network.load(inputs, self.device)
        self.saved.load_into(network.module)
        found = Stream(inputs, network, labels, self.device).embeddings(self.allocate)
        return found[0], found[1] if labels is None else labels

    def _opinion(self, standardiser: Standardiser) -> nn.Linear | None:
        """A head that has not seen the pool's own labels or captions."""
        if self.training.trusted:
            return self._trusted(standardiser)
        if self.saved:
            return self.saved.head(standardiser, self.classes)
        if self.classes is None:
            return None
        if (names := self._name_embeddings(self.classes)) is not None:
            return references.zero_shot_classifier(names, standardiser)
        if self.training.settings.reference == "zero-shot":
            raise DataselectError(
                "--reference zero-shot needs class names and a --model that reads text; "
                "give --class-names and a CLIP model, or use --reference fitted."
            )
        return None

    def _trusted(self, standardiser: Standardiser) -> nn.Linear:
        trusted, seed, progress = (
            self.training.trusted,
            self.training.settings.seed,
            self.training.run.progress,
        )
        assert trusted is not None
        vectors = trusted.vectors(self.allocate)
        if vectors.shape[1] != len(standardiser.mean):
            raise DataselectError(
                "The vectors of --reference and the pool differ in length; make them with one model."
            )
        if self.classes is None:
            captions = trusted.caption_vectors(self.allocate)
            return references.fit_matcher(
                vectors, captions, np.arange(len(vectors)), standardiser, seed, progress
            )
        theirs = Classes.of(trusted.samples)
        labels = self.classes.places_of(theirs.labels, theirs.names)[theirs.ids]
        return references.fit_classifier(
            vectors, labels, len(self.classes.labels), standardiser, seed, progress
        )

    def _name_embeddings(self, classes: Classes) -> Tensor | None:
        """Kept on disk, so that new labels under the same names need no model to be loaded."""
        inputs, run = self.training.inputs, self.training.run
        if (
            not classes.names
            or inputs.settings.embeddings
            or not (inputs.of_texts or is_open_clip(inputs.model))
        ):
            return None
        prompts = [
            ("{}" if inputs.of_texts else PROMPT).format(name.replace("_", " ")) for name in classes.names
        ]

        def make(scratch: Scratch) -> dict[str, Any]:
            encoder = load_text_encoder(run, inputs.model, clip=not inputs.of_texts)
            _save(scratch, {"names": encoder.embed(encoder.tower.tokenize(prompts))})
            return {"names": len(prompts)}

        result = Result("class-names", 1, inputs.model.identity, {"prompts": digest(prompts)})
        return load_file(run.work.build(result, make, run.progress) / WEIGHTS, str(self.device))["names"]


def _save(scratch: Scratch, tensors: dict[str, Tensor]) -> None:
    with scratch.file(WEIGHTS) as path:
        path.write_bytes(save({name: value.cpu().contiguous() for name, value in tensors.items()}))
