"""Each of the SAE's fast paths against the plain way to compute the same thing."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import normalize

from dataselect.sae import kernels
from dataselect.sae.codes import Codes, batch_top_k, select, select_numba, select_torch
from dataselect.sae.crew import Crew
from dataselect.sae.gradients import AUX_WEIGHT, Batch, Weights, gradient_numba, gradient_torch
from dataselect.sae.optimiser import Adam, adam_factors
from dataselect.sae.trainer import PREFIXES, aux_codes, sample_levels

SELECTORS = pytest.mark.parametrize("choose", [select_numba, select_torch])
GRADIENTS = {"numba": lambda *parts: gradient_numba(*parts, Crew(2)), "torch": gradient_torch}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def dense(codes, latents):
    return torch.zeros(len(codes), latents).index_put_((codes.rows(), codes.latents), codes.values)


def keep_top(scores, k):
    top = scores.topk(k)
    return torch.zeros_like(scores).scatter(-1, top.indices, top.values.relu())


def random_weights(latents, width):
    decoder = normalize(torch.randn(latents, width))
    return Weights(0.2 * torch.randn(latents, width), 0.1 * torch.randn(latents), decoder)


@SELECTORS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("latents", "k"), [(4096, 32), (1000, 7), (1000, 600), (40, 32), (1, 1), (65536, 3)])
def test_selection_equals_torch_topk(choose, dtype, latents, k):
    scores = (torch.randn(20, latents) - torch.linspace(0, 6, 20)[:, None]).to(dtype)  # down to no positives
    codes = choose(scores, k, 0)
    rows = codes.rows()
    assert torch.equal(dense(codes, latents).topk(k).values, scores.topk(k).values.relu().float())
    assert torch.equal(codes.values, scores[rows, codes.latents].float())
    assert codes.offsets.diff().max() <= k
    assert (codes.values > 0).all()
    assert ((rows * latents + codes.latents).diff() > 0).all()


@SELECTORS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_floor_keeps_all_above_it(choose, dtype):
    scores = torch.randn(30, 700).to(dtype)
    assert torch.equal(dense(choose(scores, 700, 1.3), 700), (scores * (scores > 1.3)).float())


def test_ties_go_to_the_earlier_latent():
    scores = torch.ones(2, 600)
    scores[1, 599] = 2
    assert select(scores, 3).latents.tolist() == [0, 1, 2, 0, 1, 599]


def test_batch_top_k_shares_the_budget_between_tokens():
    scores = torch.randn(50, 200) * torch.rand(50, 1)
    codes = batch_top_k(Codes.join([select(scores[:20], 200), select(scores[20:], 200)]), 5)
    assert torch.equal(dense(codes, 200), keep_top(scores.flatten(), 250).view(50, 200))


@pytest.mark.parametrize("latents", [1, 2, 10, 4096])
def test_prefixes_are_distinct_and_end_at_the_whole_dictionary(latents):
    levels = sample_levels(latents, np.random.default_rng(0))
    assert len(levels) == latents
    assert (np.diff(levels) >= 0).all()
    assert np.unique(levels).tolist() == list(range(min(PREFIXES, latents)))


def dense_loss(kind, x, weights, levels, dead, k, l1):
    scores, decoder = x @ weights.encoder.T + weights.bias, normalize(weights.decoder)
    z = {
        "topk": keep_top(scores, k),
        "batchtopk": keep_top(scores.flatten(), k * len(x)).view_as(scores),
        "relu": scores.relu(),
    }[kind]
    errors = [(z * (levels <= level)) @ decoder - x for level in levels.unique()]
    loss = torch.stack(errors).square().mean() + l1 * z.sum() / x.numel()
    if len(dead):
        revived = keep_top(scores[:, dead], k) @ decoder[dead]
        loss = loss + AUX_WEIGHT * (revived + errors[-1].detach()).square().mean()
    return loss


@pytest.mark.parametrize("path", GRADIENTS)
@pytest.mark.parametrize(("kind", "dead"), [("topk", 0), ("topk", 40), ("batchtopk", 40), ("relu", 0)])
def test_sparse_gradients_equal_autograd_on_the_dense_loss(path, kind, dead):
    latents, k, l1 = 600, 6, 0.7 * (kind == "relu")
    x, weights, dead = (
        torch.randn(300, 37),
        random_weights(latents, 37),
        torch.randperm(latents)[:dead].sort()[0],
    )
    levels = torch.from_numpy(sample_levels(latents, np.random.default_rng(0)))
    scores = x @ weights.encoder.T + weights.bias
    codes = select(scores, k if kind == "topk" else latents)
    codes = batch_top_k(codes, k) if kind == "batchtopk" else codes
    found = weights.zeros()
    norm = GRADIENTS[path](Batch(x, codes, aux_codes(scores, dead, k), levels, l1), weights.decoder, found)

    free = Weights(*(tensor.double().requires_grad_() for tensor in weights))
    expected = torch.autograd.grad(dense_loss(kind, x.double(), free, levels, dead, k, l1), free)
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=1e-5 * float(theirs.abs().max()))
    assert norm == pytest.approx(float(torch.nn.utils.get_total_norm(expected)), rel=1e-5)


@pytest.mark.parametrize("path", ["numba", "torch"])
def test_adam_equals_torch_with_clipping_and_unit_rows(path):
    adam = Adam(random_weights(300, 21))
    expected = Weights(*(tensor.clone() for tensor in adam.weights))
    reference = torch.optim.Adam(expected, lr=0.01)
    for step, size in enumerate([1e-3, 1.0, 1e-8, 0.1]):  # below and above the clip, and near epsilon
        for ours, theirs in zip(adam.gradient, expected, strict=True):
            theirs.grad = ours.add_(size * torch.randn_like(ours)).clone()
        factors = adam_factors(step, 0.01, float(torch.nn.utils.clip_grad_norm_(expected, 1.0)))
        adam.step_numba(factors, Crew(2)) if path == "numba" else adam.step_torch(factors)
        reference.step()
        expected.decoder.copy_(normalize(expected.decoder))
    torch.testing.assert_close(adam.weights, expected)
    assert torch.equal(adam.fast_encoder, adam.weights.encoder.to(adam.fast_encoder.dtype))


def test_a_crew_returns_blocks_in_order_and_passes_errors_on():
    crew = Crew(4)
    assert crew.over_blocks(lambda block: block, 7, 3) == [slice(0, 3), slice(3, 6), slice(6, 7)]
    with pytest.raises(ZeroDivisionError):
        crew.over_blocks(lambda block: 1 / (block.start - 500), 1000, 1)


def side_by_side(arrays, random):
    """Copies that adjoin in one buffer, in a random order, as an allocator may place them."""
    buffer, end, copies = np.zeros(1 << 20, np.uint8), 0, {}
    for name in random.permutation(list(arrays)):
        array = arrays[name]
        copies[name] = buffer[end : end + array.nbytes].view(array.dtype).reshape(array.shape)
        copies[name][:] = array
        end += array.nbytes + -array.nbytes % 16
    return SimpleNamespace(**copies)


@pytest.mark.parametrize("width", [32, 100])
def test_no_sum_depends_on_where_its_arrays_lie(width):
    """A compiled loop may choose between a vector and a scalar form by its arrays' addresses."""
    random, latents, tokens, results = np.random.default_rng(0), 8, 60, set()
    shapes = {"x": (tokens, width), "errors": (tokens, 2, width), "bias": (latents,)}
    shapes |= dict.fromkeys(("values", "slopes"), (tokens * latents,))
    shapes |= dict.fromkeys(("weights", "by_encoder", "by_decoder", "mean", "square"), (latents, width))
    arrays = {name: random.random(shape, np.float32) for name, shape in shapes.items()}
    by_token = np.arange(tokens + 1) * latents, np.tile(np.arange(latents), tokens)
    starts, rows = np.arange(latents + 2) * tokens, np.tile(np.arange(tokens), latents)
    for _ in range(300):
        a = side_by_side(arrays, random)
        gradient, levels = (a.by_encoder, a.bias, a.by_decoder), np.arange(latents) // 4
        kernels.nested_errors(0, tokens, a.x, *by_token, a.values, a.weights, levels, a.errors, a.slopes)
        term = starts, rows, a.slopes, rows, a.values, a.errors.reshape(-1, width)
        kernels.add_gradients(0, latents, a.x, *term, *gradient)
        norm = kernels.project(0, latents, a.weights, *gradient)
        kernels.adam_rows(a.weights, a.by_decoder, a.mean, a.square, adam_factors(0, 0.01, 1), True)
        results.add((norm, *(getattr(a, name).tobytes() for name in arrays)))
    assert len(results) == 1
