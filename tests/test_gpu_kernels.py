"""Each Triton kernel against the CPU's way to the same result."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from test_backbones import IMAGES, clip_tower, timm_tower
from torch.nn.functional import normalize

from dataselect.backbones import TimmTower, normalise
from dataselect.graph.leaders import Leaders
from dataselect.pool.images import centre_square
from dataselect.sae.codes import Codes, select
from dataselect.sae.crew import Crew
from dataselect.sae.gradients import Batch, Weights, gradient_numba, gradient_triton
from dataselect.sae.trainer import aux_codes, sample_levels


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("latents", "k"), [(16384, 32), (1000, 7), (40, 32), (300, 128), (2, 1), (65536, 3)])
def test_the_largest_scores_are_the_cpus_with_their_ties(gpu, latents, k):
    from dataselect.gpu.top_k import top_columns

    scores = ((4 * torch.randn(4, latents)).round() - torch.tensor([0, 5, 12, 40])[:, None]).bfloat16()
    found = top_columns(scores.to(gpu), k).cpu().sort().values
    assert (found.diff() > 0).all()
    assert found[scores.gather(1, found) > 0].tolist() == select(scores, k).latents.tolist()


@pytest.mark.parametrize(("size", "dtype"), [(7, torch.float32), (40, torch.bfloat16)])
def test_the_leaders_of_a_search_equal_a_sort(gpu, size, dtype):
    dots, bias, queries = torch.randn(4, 1300).to(dtype), torch.randn(1290), torch.tensor([5, 0, 3])
    leaders = Leaders(6, size, gpu)
    for start, end in ((0, 3), (3, 1100), (1100, 1290)):
        tile = queries, dots[:, start:].contiguous(), bias[start:end]
        leaders.offer_triton(*(each.to(gpu) for each in tile), start)
    expected = (dots[:3, :1290] + bias).topk(size)
    scores, order = leaders.scores[queries].sort(descending=True)
    assert torch.equal(scores.cpu(), expected.values)
    assert leaders.ids[queries].gather(1, order).tolist() == expected.indices.tolist()
    assert (leaders.ids[[1, 2, 4]] == -1).all()


@pytest.mark.parametrize(("k", "dead", "l1"), [(4, 0, 0), (4, 9, 0), (24, 0, 0.7)])
def test_the_saes_gradient_is_the_cpus(gpu, k, dead, l1):
    x, weights = (
        torch.randn(36, 150),
        Weights(torch.randn(24, 150) / 9, torch.randn(24), torch.randn(24, 150)),
    )
    scores, decoder = x @ weights.encoder.T + weights.bias, normalize(weights.decoder)
    scores[0] = -1  # a token without codes
    codes, aux = select(scores, k), aux_codes(scores, torch.arange(dead) * 2, 3)
    levels = torch.from_numpy(sample_levels(24, np.random.default_rng(0)))
    expected, found = weights.zeros(), weights.zeros().to(gpu)
    norm = gradient_numba(Batch(x, codes, aux, levels, l1), decoder, expected, Crew(1))

    codes, aux = (each and Codes(*(part.to(gpu) for part in vars(each).values())) for each in (codes, aux))
    batch = Batch(x.to(gpu), codes, aux, levels.to(gpu), l1)
    assert gradient_triton(batch, decoder.to(gpu), found) == pytest.approx(norm, rel=1e-4)
    torch.testing.assert_close(found.to("cpu"), expected, rtol=1e-4, atol=1e-7)


def test_images_of_any_size_are_cropped_and_resized_as_pillow_does(gpu):
    from dataselect.gpu.resizing import write_squares

    shapes, places = [(90, 141), (63, 40), (17, 9), (1, 1)], [4, 0, 1, 3]
    images = [torch.randint(256, (3, *shape), dtype=torch.uint8) for shape in shapes]
    out = torch.zeros(5, 40, 40, 3, dtype=torch.uint8, device=gpu)
    write_squares(out, places, [image.to(gpu) for image in images])
    for place, pixels in zip(places, images, strict=True):
        image = Image.fromarray(pixels.permute(1, 2, 0).numpy())
        expected = np.array(image.crop(centre_square(*image.size)).resize((40, 40), Image.BICUBIC), int)
        assert np.abs(out[place].cpu().numpy() - expected).max() <= 1
    assert not out[2].any()


@pytest.mark.parametrize(
    "name", ["vit_small_patch14_dinov2", "vit_small_patch16_dinov3", "convnext_atto", "clip"]
)
@torch.inference_mode()
def test_fused_layers_give_what_the_librarys_own_do(gpu, name):
    from dataselect.gpu.layers import fuse_layers

    if name == "convnext_atto":
        tower = TimmTower(timm.create_model(name, num_classes=0, depths=(1, 1, 1, 1)).eval(), 64)
    else:
        tower = clip_tower() if name == "clip" else timm_tower(name)
    for weight in tower.module.parameters():
        if weight.ndim == 1:  # biases and scales start at values that would hide a mistake
            weight.normal_(0.5, 0.3)
    pixels = normalise(tower, torch.from_numpy(IMAGES[:2]))
    expected = tower.embed(pixels)
    fuse_layers(tower.module.to(gpu))
    torch.testing.assert_close(tower.embed(pixels.to(gpu)).cpu(), expected, atol=5e-3, rtol=0)


def test_every_kernel_compiles_for_an_h100(gpu, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("compile_kernels.py")
    done = subprocess.run([sys.executable, script, "90"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(set(done.stdout.split())) == 6
