"""Which tokens each family of models gives, checked against hooks on the real architectures."""

import numpy as np
import open_clip
import pytest
import timm
import torch

from dataselect.backbones import Backbone, ClipTower, TimmTower, normalise
from dataselect.cpu_layers import attend
from dataselect.devices import torch_threads
from dataselect.errors import UsageError
from dataselect.model_names import SHORT_NAMES, ModelSpec

CPU = torch.device("cpu")
IMAGES = np.random.default_rng(0).integers(0, 256, (4, 64, 64, 3), np.uint8)


def timm_tower(name):
    torch.manual_seed(0)
    return TimmTower(timm.create_model(name, num_classes=0, img_size=64, depth=2).eval(), 64)


def clip_tower():
    vision = {"image_size": 64, "patch_size": 16, "width": 32, "layers": 2, "head_width": 16}
    clip = open_clip.CLIP(
        16, vision, {"context_length": 4, "vocab_size": 8, "width": 8, "heads": 1, "layers": 1}
    )
    clip.visual.preprocess_cfg = {"mean": (0.5,) * 3, "std": (0.5,) * 3}
    return ClipTower(clip.eval())


@pytest.mark.parametrize(
    ("make", "prefix"),
    [
        (lambda: timm_tower("vit_small_patch14_dinov2"), 1),
        (lambda: timm_tower("vit_small_patch16_dinov3"), 5),
        (lambda: timm_tower("vit_base_patch16_siglip_224"), 0),
        (clip_tower, 1),
    ],
    ids=["dinov2", "dinov3", "siglip", "clip"],
)
@torch.inference_mode()
def test_tokens_are_the_last_blocks_patches_before_the_norm(make, prefix):
    tower, seen = make(), []
    blocks = getattr(tower.module, "blocks", None) or tower.module.transformer.resblocks
    blocks[-1].register_forward_hook(lambda _, __, output: seen.append(output))
    pixels = normalise(tower, torch.from_numpy(IMAGES))
    tokens, embeddings = tower.look(pixels)
    assert tokens.shape[1] == 16
    assert torch.equal(tokens, seen[0][:, prefix:])
    torch.testing.assert_close(embeddings, tower.embed(pixels))
    if prefix == 5:
        torch.testing.assert_close(embeddings, tower.module.norm(seen[0])[:, 0])


@pytest.mark.parametrize(
    "name", ["vit_small_patch14_dinov2", "vit_small_patch16_dinov3", "vit_base_patch16_siglip_224", "clip"]
)
def test_the_tuned_backbone_agrees_with_the_plain_one_whatever_the_batch_holds(name):
    tower = clip_tower() if name == "clip" else timm_tower(name)
    plain = Backbone(tower, CPU, torch.float32).look(IMAGES)
    tuned = Backbone.tuned(tower, CPU)
    with torch_threads(1):
        looks = tuned.look(IMAGES), plain, tuned.look(IMAGES[::-1].copy())
    for ours, theirs, turned in zip(*looks, strict=True):
        assert torch.cosine_similarity(ours.float(), theirs.float(), dim=-1).min() > 0.999
        assert torch.equal(ours, turned.flip(0))


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 0.3}])
def test_plain_attention_equals_the_fused_one(options):
    inputs = torch.randn(3, 2, 4, 9, 16, generator=torch.Generator().manual_seed(0)) + 1
    fused = torch.nn.functional.scaled_dot_product_attention(*inputs, **options)
    torch.testing.assert_close(attend(*inputs, **options), fused)


@pytest.mark.parametrize("short", SHORT_NAMES)
def test_short_names_name_published_weights(short):
    architecture, _, weights = SHORT_NAMES[short][0].partition(":")
    assert (
        open_clip.get_pretrained_cfg(architecture, weights)
        if weights
        else timm.get_pretrained_cfg(architecture)
    )
    assert ModelSpec.parse(SHORT_NAMES[short][0]) == ModelSpec.parse(short.upper())


def test_the_wrong_activation_is_refused():
    with pytest.raises(UsageError, match="ViT-B-32-quickgelu:openai"):
        Backbone.load(ModelSpec.parse("ViT-B-32:openai"), CPU)
