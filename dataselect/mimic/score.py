"""The mimic score m_i = ⟨−g_i, v⟩ / ‖v‖ with v = θ_ref − θ_t, and the weights that follow from it.

It is a directional derivative of each sample's loss, so no per-sample gradient is ever formed.
"""

import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from dataselect.errors import DataselectError, UsageError
from dataselect.mimic import ranks

TINY = 1e-20  # makes the score 0 where v is 0
CANCELLED = 0.02  # a square distance below this share of its terms has lost too many digits
Losses = Callable[[], Tensor]


class Step(NamedTuple):
    loss: Tensor  # Σ weight · loss, to call `backward` on
    scores: Tensor  # [batch]: the mimic scores of this rank's samples
    weights: Tensor  # [batch]: they sum to 1 over all ranks
    losses: Tensor  # [batch], unweighted


def residuals(logits: Tensor, labels: Tensor) -> Tensor:
    """p − onehot: the gradient of each sample's cross-entropy in its logits."""
    p = logits.softmax(1)
    return p.scatter_add_(1, labels[:, None], p.new_full((len(p), 1), -1))


class ReferenceHead:
    """The closed form for a linear head. V is never formed: writing it costs more than all of its uses."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self.weight, self.bias = weight, bias
        self.shared, self.square = weight.sum(0), _dot(weight, weight)

    def scores(self, head: nn.Linear, features: Tensor, logits: Tensor, errors: Tensor) -> Tensor:
        """m_i = (onehot_i − p_i)ᵀ V h_i / ‖V‖, from the head's logits and `residuals`."""
        lead = F.linear(features, self.weight, self.bias).sub_(logits)  # V h
        return torch.linalg.vecdot(lead, errors).div_(-(max(self._square_distance(head), TINY) ** 0.5))

    def _square_distance(self, head: nn.Linear) -> float:
        """‖V‖², with V centred over the classes. Residuals sum to 0, so that shows in the norm alone."""
        weight, classes = head.weight, len(self.bias)
        shared, bias = weight.sum(0).sub_(self.shared), self.bias - head.bias
        square = self.square - 2 * _dot(self.weight, weight) + _dot(weight, weight)
        square -= _dot(shared, shared) / classes
        if square < CANCELLED * self.square:
            v = self.weight - weight
            square = _dot(v.sub_(v.mean(0)), v)
        return square + _dot(bias.sub_(bias.sum().item() / classes), bias)


def _dot(first: Tensor, second: Tensor) -> float:
    return first.ravel().dot(second.ravel()).item()


class _ForwardModeRepairs(TorchFunctionMode):
    """Makes tangents pass through attention and autocast. Operators that no tangent reaches run as ever."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        attends = func is F.scaled_dot_product_attention or func is F.multi_head_attention_forward
        if attends and any(_tangent(value) is not None for value in (*args, *kwargs.values())):
            with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no forward mode
                output = func(*args, **kwargs)
        else:
            output = func(*args, **kwargs)
        tangent = _tangent(output)
        if tangent is None or tangent.dtype == output.dtype:
            return output
        # A norm with float32 weights gives a bf16 value a float32 tangent, which the next product refuses.
        return forward_ad.make_dual(forward_ad.unpack_dual(output).primal, tangent.to(output.dtype))


def _tangent(value: object) -> Tensor | None:
    return forward_ad.unpack_dual(value).tangent if isinstance(value, Tensor) else None


class _Closure(nn.Module):
    """Lets `functional_call` swap one layer's parameters for the length of any computation."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, losses: Losses) -> Tensor:
        return losses()


def directional_scores(
    reference: Mapping[str, Tensor], layer: nn.Module, losses: Losses
) -> tuple[Tensor, Tensor]:
    """The losses, ready for `backward`, and their scores, from one forward pass that carries a tangent."""
    current = {name: layer.get_parameter(name) for name in reference}
    v = {name: reference[name] - parameter.detach() for name, parameter in current.items()}
    norm = torch.nn.utils.get_total_norm(v.values())
    with forward_ad.dual_level(), _ForwardModeRepairs():
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch's, about its own code
            duals = {f"layer.{name}": forward_ad.make_dual(current[name], v[name]) for name in v}
        values, slopes = forward_ad.unpack_dual(torch.func.functional_call(_Closure(layer), duals, (losses,)))
    if values.ndim != 1:
        raise UsageError("Grad-Mimic needs one loss per sample; compute it with reduction='none'.")
    if slopes is None:
        raise UsageError("The loss does not depend on the scored layer; name one that the forward pass uses.")
    return values, -slopes.detach().float() / norm.clamp(min=TINY)


def batch_weights(scores: Tensor, temperature: float | None) -> Tensor:
    """softmax(m / τ) over the batch of all ranks. No τ means twice the scores' standard deviation."""
    everyone, own = ranks.gather(scores)
    scaled = everyone / temperature if temperature else F.layer_norm(everyone, everyone.shape, eps=TINY) / 2
    return scaled.softmax(0)[own]


def find_layer(model: nn.Module, name: str) -> nn.Module:
    layers = {path: layer for path, layer in model.named_modules() if any(True for _ in layer.parameters())}
    if name not in layers:
        last = ", ".join(list(layers)[-4:])
        raise UsageError(f"The model has no layer {name!r} with weights; its last ones are {last}.")
    return layers[name]


class GradMimic:
    """Mimic weights inside any torch training loop.

    `reference` is a model of the same shape or its state dict, of which only `layer` is read. Under
    `torch.distributed` the weights are normalised across ranks, and the loss suits averaged gradients.
    """

    def __init__(
        self,
        model: nn.Module,
        reference: nn.Module | Mapping[str, Tensor],
        layer: str,
        temperature: float | None = None,
    ) -> None:
        if temperature is not None and not temperature > 0:
            raise UsageError(f"The temperature must be above 0, not {temperature}.")
        if isinstance(model, nn.parallel.DistributedDataParallel):
            model = model.module
        state = reference.state_dict() if isinstance(reference, nn.Module) else reference
        self.layer, self.temperature = find_layer(model, layer), temperature
        self.reference = {
            name: _counterpart(state, f"{layer}.{name}".lstrip("."), parameter)
            for name, parameter in self.layer.named_parameters()
        }

    def __call__(self, losses: Losses) -> Step:
        """`losses` runs the model on one batch and returns one loss per sample."""
        return self._weigh(*directional_scores(self.reference, self.layer, losses))

    def classify(self, features: Tensor, labels: Tensor) -> Step:
        """The closed form, where the layer is a linear head with a bias and the loss is cross-entropy."""
        if not isinstance(self.layer, nn.Linear) or self.layer.bias is None:
            raise UsageError(
                "The closed form needs a linear head with a bias; call the hook with a loss instead."
            )
        features = features.to(self.layer.weight.dtype)
        with torch.autocast(features.device.type, enabled=False):  # the score is a difference of logits
            logits = self.layer(features)
            with torch.no_grad():
                scores = self.reference_head.scores(self.layer, features, logits, residuals(logits, labels))
        return self._weigh(F.cross_entropy(logits, labels, reduction="none"), scores.float())

    @cached_property
    def reference_head(self) -> ReferenceHead:
        return ReferenceHead(self.reference["weight"], self.reference["bias"])

    def _weigh(self, losses: Tensor, scores: Tensor) -> Step:
        weights, world = batch_weights(scores, self.temperature), ranks.world_size()
        return Step(losses.float().dot(weights * world if world > 1 else weights), scores, weights, losses)


def _counterpart(state: Mapping[str, Tensor], name: str, parameter: Tensor) -> Tensor:
    if name not in state or state[name].shape != parameter.shape:
        raise DataselectError(
            f"The reference has no {name} of shape {list(parameter.shape)}; use one of the same architecture."
        )
    return state[name].detach().to(parameter, copy=True)
