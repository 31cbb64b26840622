"""The models that stage 1 trains: a linear head, over stored embeddings or over a network that makes them."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dataselect.mimic import ranks
from dataselect.mimic.features import Standardiser
from dataselect.mimic.score import GradMimic, Step

LOGIT_SCALE = 50.0  # for a head on pretrained towers, which a softer loss would pull apart
Encode = Callable[[Tensor], Tensor]


def _as_stored(vectors: Tensor) -> Tensor:
    return vectors


def linear_head(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    head = nn.utils.skip_init(nn.Linear, weight.shape[1], len(weight), device=weight.device)
    head.load_state_dict({"weight": weight, "bias": weight.new_zeros(len(weight)) if bias is None else bias})
    return head


def clip_losses(images: Tensor, texts: Tensor, scale: Tensor | float) -> Tensor:
    """Each pair's half of both directions of the contrastive loss, against the batch of all ranks."""
    images, texts = F.normalize(images, dim=1), F.normalize(texts, dim=1)
    (all_images, own), (all_texts, _) = ranks.gather(images), ranks.gather(texts)
    partners = torch.arange(own.start, own.stop, device=images.device)
    by_image = F.cross_entropy(scale * images @ all_texts.T, partners, reduction="none")
    by_text = F.cross_entropy(scale * texts @ all_images.T, partners, reduction="none")
    return (by_image + by_text) / 2


class Learner(nn.Module):
    """Called with a batch's inputs and targets, it gives one loss per sample."""

    def __init__(
        self,
        standardiser: Standardiser,
        head: nn.Linear | None,
        network: nn.Module | None = None,
        encode: Encode = _as_stored,
        encode_targets: Encode = _as_stored,
    ) -> None:
        super().__init__()
        self.network, self.standardiser, self.head = network, standardiser, head
        self.encode, self.encode_targets = encode, encode_targets

    def features(self, inputs: Tensor) -> Tensor:
        return self.standardiser(self.encode(inputs))

    def outputs(self, inputs: Tensor) -> Tensor:
        return self.encode(inputs) if self.head is None else self.head(self.features(inputs))

    def step(self, mimic: GradMimic, inputs: Tensor, targets: Tensor) -> Step:
        return mimic(lambda: self(inputs, targets))


class Classifier(Learner):
    def forward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.outputs(inputs), labels, reduction="none")

    def step(self, mimic: GradMimic, inputs: Tensor, targets: Tensor) -> Step:
        if mimic.layer is self.head:
            return mimic.classify(self.features(inputs), targets)
        return super().step(mimic, inputs, targets)


class Matcher(Learner):
    """CLIP's task. The head, where there is one, carries the image's embedding into the captions' space."""

    def forward(self, images: Tensor, captions: Tensor) -> Tensor:
        learned = getattr(self.network, "logit_scale", None) if self.head is None else None
        scale = LOGIT_SCALE if learned is None else learned.exp().clamp(max=100)
        return clip_losses(self.outputs(images), self.encode_targets(captions), scale)
