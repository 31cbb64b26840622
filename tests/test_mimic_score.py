import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, vmap

from dataselect.errors import DataselectError, UsageError
from dataselect.mimic.learners import clip_losses
from dataselect.mimic.score import GradMimic


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def moved(model, distance=0.3):
    other = copy.deepcopy(model)
    for parameter in other.parameters():
        parameter.data += distance * torch.randn_like(parameter)
    return other


def by_per_sample_gradients(model, reference, layer, losses, count, centre=False):
    """The paper's definition, with every g_i formed. `losses(forward)` gives one loss per sample."""
    theta = {name: value.detach() for name, value in model.named_parameters() if name.startswith(layer + ".")}
    v = {name: reference.state_dict()[name] - value for name, value in theta.items()}
    if centre:
        v = {name: value - value.mean(0) for name, value in v.items()}

    def loss(values, onehot):
        return losses(lambda *inputs: functional_call(model, values, inputs)) @ onehot

    g = vmap(grad(loss), in_dims=(None, 0))(theta, torch.eye(count))
    norm = torch.cat([value.flatten() for value in v.values()]).norm()
    return sum(-g[name].flatten(1) @ v[name].flatten() for name in v) / norm


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True) for _ in range(2))
        )
        self.head = nn.Linear(8, 5)

    def forward(self, tokens):
        return self.head(self.blocks(tokens)[:, 0])


@pytest.mark.parametrize(("distance", "error"), [(0.3, 1e-5), (0.03, 1e-4), (1e-4, 1e-2)])
def test_the_closed_form_equals_per_sample_gradients(distance, error):
    model = nn.Sequential(nn.Linear(12, 5))
    reference, features, labels = moved(model, distance), torch.randn(16, 12), torch.randint(5, (16,))
    losses = lambda forward: F.cross_entropy(forward(features), labels, reduction="none")  # noqa: E731
    expected = by_per_sample_gradients(model, reference, "0", losses, 16, centre=True)
    with torch.autocast("cpu", torch.bfloat16, enabled=distance < 0.1):
        scores = GradMimic(model, reference, "0").classify(features, labels).scores
    torch.testing.assert_close(scores, expected, atol=error, rtol=0)


def test_a_row_shared_by_all_classes_does_not_shrink_the_score():
    head, features, labels = nn.Linear(12, 5), torch.randn(16, 12), torch.randint(5, (16,))
    reference = moved(head)
    before = GradMimic(head, reference, "").classify(features, labels).scores
    reference.weight.data += torch.randn(12)
    torch.testing.assert_close(GradMimic(head, reference, "").classify(features, labels).scores, before)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(
    "layer", ["head", "blocks.1.linear2", "blocks.0.linear1", "blocks.0.self_attn.out_proj", "blocks.0"]
)
def test_the_directional_derivative_equals_per_sample_gradients(layer):
    model, tokens, labels = Transformer(), torch.randn(6, 4, 8), torch.randint(5, (6,))
    reference = moved(model)
    losses = lambda forward: F.cross_entropy(forward(tokens), labels, reduction="none")  # noqa: E731
    expected = by_per_sample_gradients(model, reference, layer, losses, 6)
    torch.testing.assert_close(GradMimic(model, reference, layer)(lambda: losses(model)).scores, expected)


def test_the_clip_loss_scores_equal_per_sample_gradients():
    from open_clip.loss import ClipLoss

    model = nn.Sequential(nn.Linear(10, 16), nn.GELU(), nn.Linear(16, 8))
    reference, images, texts = moved(model), torch.randn(12, 10), torch.randn(12, 8)
    losses = lambda forward: clip_losses(forward(images), texts, 10.0)  # noqa: E731
    step = GradMimic(model, reference, "0")(lambda: losses(model))
    torch.testing.assert_close(step.scores, by_per_sample_gradients(model, reference, "0", losses, 12))
    theirs = ClipLoss()(F.normalize(model(images)), F.normalize(texts), torch.tensor(10.0))
    torch.testing.assert_close(step.losses.mean(), theirs)


def test_batch_norm_in_training_mode_matches_a_finite_difference():
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1)).double()
    reference, inputs = moved(model), torch.randn(9, 4).double()
    scores = GradMimic(model, reference, "0")(lambda: model(inputs)[:, 0]).scores
    assert model[1].num_batches_tracked == 1
    v = {name: reference.state_dict()[name] - model.state_dict()[name] for name in ("0.weight", "0.bias")}
    norm = torch.cat([value.flatten() for value in v.values()]).norm()
    nudged = {name: model.state_dict()[name] + 1e-7 * value / norm for name, value in v.items()}
    slopes = (functional_call(model, nudged, inputs) - model(inputs))[:, 0] / 1e-7
    torch.testing.assert_close(scores, -slopes.float(), atol=1e-5, rtol=1e-4)


def test_the_loss_trains_every_layer_with_detached_weights():
    model, tokens, labels = Transformer(), torch.randn(6, 4, 8), torch.randint(5, (6,))
    losses = lambda: F.cross_entropy(model(tokens), labels, reduction="none")  # noqa: E731
    step = GradMimic(model, moved(model), "blocks.0.linear2", temperature=0.1)(losses)
    torch.testing.assert_close(step.weights, (step.scores / 0.1).softmax(0))
    found = torch.autograd.grad(step.loss, list(model.parameters()))
    torch.testing.assert_close(found, torch.autograd.grad(losses() @ step.weights, list(model.parameters())))


@pytest.mark.parametrize("temperature", [None, 0.05])
def test_at_the_reference_scores_are_zero_and_weights_uniform(temperature):
    head, features, labels = nn.Linear(3, 2), torch.randn(4, 3), torch.randint(2, (4,))
    mimic = GradMimic(head, head, "", temperature)
    for step in (mimic.classify(features, labels), mimic(lambda: head(features).sum(1))):
        assert step.scores.tolist() == [0] * 4 and step.weights.tolist() == [0.25] * 4


def test_misuse_of_the_hook_is_named():
    model, tokens = Transformer(), torch.randn(2, 4, 8)
    with pytest.raises(UsageError, match=r"no layer 'fc'.*head"):
        GradMimic(model, model, "fc")
    with pytest.raises(DataselectError, match=r"no head.weight of shape \[5, 8\]"):
        GradMimic(model, {"head.weight": torch.zeros(3, 8)}, "head")
    with pytest.raises(UsageError, match="one loss per sample"):
        GradMimic(model, moved(model), "head")(lambda: model(tokens).mean())
    with pytest.raises(UsageError, match="does not depend"):
        GradMimic(model, moved(model), "head")(lambda: model.blocks(tokens).sum((1, 2)))


@pytest.mark.parametrize("layer", ["blocks.0.linear2", "blocks.0.self_attn"])
def test_scores_under_autocast_are_close_to_exact_ones(layer):
    model, tokens = Transformer(), torch.randn(32, 4, 8)
    mimic = GradMimic(model, moved(model), layer)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = mimic(lambda: model(tokens.bfloat16()).square().sum(1))
    rounded.loss.backward()
    assert (
        torch.cosine_similarity(rounded.scores, mimic(lambda: model(tokens).square().sum(1)).scores, 0) > 0.99
    )
