"""The file that holds a trained model, which `--reference` also reads.

A network's weights keep the names that its library gives them. `head.weight` and `head.bias` act on the
embedding scaled to unit length, so they mean the same for any pool.
"""

import json
from dataclasses import dataclass

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from dataselect.errors import DataselectError
from dataselect.mimic.features import Standardiser
from dataselect.mimic.learners import Learner
from dataselect.mimic.reference import on_standardised, on_unit_length
from dataselect.stages.mimic_inputs import Classes

HEAD_KEYS = ("head.weight", "head.bias")


def to_bytes(learner: Learner, classes: Classes | None, model: str | None) -> bytes:
    tensors = {} if learner.network is None else learner.network.state_dict()
    if learner.head is not None:
        tensors |= zip(HEAD_KEYS, on_unit_length(learner.head, learner.standardiser), strict=True)
    described = {"model": model, "labels": classes and classes.labels, "names": classes and classes.names}
    # Clones, since safetensors refuses tied weights.
    return save(
        {name: value.cpu().contiguous().clone() for name, value in tensors.items()},
        {"dataselect": json.dumps(described)},
    )


@dataclass(frozen=True)
class SavedModel:
    path: str
    network: dict[str, Tensor]  # empty if the file holds a head alone
    weight: Tensor | None
    bias: Tensor | None
    labels: list[str] | None
    names: list[str] | None

    @classmethod
    def read(cls, path: str) -> "SavedModel":
        try:
            with safe_open(path, "pt") as file:
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                described = json.loads((file.metadata() or {}).get("dataselect", "{}"))
        except (SafetensorError, ValueError) as error:
            raise DataselectError(f"{path} is not a safetensors file ({error}); check --reference.") from None
        if not tensors or not all(value.isfinite().all() for value in tensors.values()):
            raise DataselectError(f"{path} is empty or holds weights that are not finite; check --reference.")
        weight, bias = (tensors.pop(name, None) for name in HEAD_KEYS)
        return cls(path, tensors, weight, bias, described.get("labels"), described.get("names"))

    def load_into(self, network: nn.Module) -> None:
        """Weights that the network has no use for, such as a text tower's, are passed over."""
        own = network.state_dict()
        for name, value in own.items():
            if name not in self.network or self.network[name].shape != value.shape:
                raise DataselectError(
                    f"{self.path} has no {name} of shape {list(value.shape)}; give its own --model."
                )
        network.load_state_dict({name: self.network[name] for name in own})

    def head(self, standardiser: Standardiser, classes: Classes | None) -> nn.Linear | None:
        """For this pool: its classes in its order, and a row of zeros for one that the file lacks."""
        if self.weight is None:
            return None
        width = len(standardiser.mean)
        listed = self.labels or (classes.labels if classes else range(width))
        bias = torch.zeros(len(listed)) if self.bias is None else self.bias
        if (
            self.weight.shape != (len(listed), width)
            or bias.shape != (len(listed),)
            or (self.labels and not classes)
        ):
            rows = len(classes.labels) if classes else width
            raise DataselectError(
                f"The head in {self.path} has shape {list(self.weight.shape)} and this task needs "
                f"{[rows, width]}; give the --model and --task that it was trained with."
            )
        table = torch.cat([self.weight.float(), bias.float()[:, None]], 1)
        if classes and self.labels:
            places = torch.from_numpy(classes.places_of(self.labels, self.names))
            table = table.new_zeros(len(classes.labels), width + 1).index_copy(
                0, places[places >= 0], table[places >= 0]
            )
        table = table.to(standardiser.mean.device)
        return on_standardised(table[:, :-1], table[:, -1], standardiser)
