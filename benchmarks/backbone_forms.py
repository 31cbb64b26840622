"""The default backbone on one core as we run it, compiled, in int8 and on fewer pixels.

Agreement is with the first form, on CUB's images: the cosine of the tokens, and the share of an image's
concepts, by their activation, that the same SAE finds in both.
"""

import itertools
import time

import numpy as np
import torch
from common import parser, print_header, print_row
from encode import SPEC, cub_sae
from torch.ao.quantization import per_channel_dynamic_qconfig, quantize_dynamic

from dataselect.backbones import Backbone, load_tower
from dataselect.devices import CPU, torch_threads
from dataselect.model_names import ModelSpec
from dataselect.pool import reading, sources
from dataselect.pool.images import decode
from dataselect.sae.model import Sae
from dataselect.stages.viewing import CPU_BATCH

IMAGES = 64


def compiled():
    backbone = Backbone.load(SPEC, CPU)
    for block in backbone.tower.module.blocks:
        block.compile(options={"freezing": True})
    return backbone


def in_int8(layers):
    """Weights get a scale per channel, and activations one per batch."""
    tower = load_tower(SPEC)
    names = [name for name, _ in tower.module.named_modules() if name.endswith(layers)]
    quantize_dynamic(tower.module, dict.fromkeys(names, per_channel_dynamic_qconfig), inplace=True)
    return Backbone(tower, CPU, torch.float32)


FORMS = {
    "as we run it": lambda: Backbone.load(SPEC, CPU),
    "compiled": compiled,
    "int8": lambda: in_int8(("qkv", "proj", "fc1", "fc2")),
    "int8, only the layers after a norm": lambda: in_int8(("qkv", "fc1")),
    "168 pixels": lambda: Backbone.load(ModelSpec.parse(SPEC.name, 168), CPU),
}


def main():
    arguments = parser(__doc__).parse_args()
    with open(cub_sae(arguments, SPEC.name), "rb") as file:
        sae = Sae.from_bytes(file.read())[0]
    shard = sources.scan([str(arguments.data / "cub" / "test-000.tar")]).shards[0]
    files, first = [sample.image for sample in itertools.islice(reading.read(shard), IMAGES)], None
    print_header("form", "first batch, s", "images per CPU second", "tokens' cosine", "shared concepts")
    for name, make in FORMS.items():
        backbone, started = make(), time.perf_counter()
        batches = np.split(np.stack([decode(data, backbone.size) for data in files]), IMAGES // CPU_BATCH)
        backbone.look(batches[0])
        opening, started = time.perf_counter() - started, time.process_time()
        tokens = torch.cat([backbone.look(batch)[0] for batch in batches]).float()
        rate, concepts = IMAGES / (time.process_time() - started), sae.concepts(tokens).dense(range(IMAGES))
        first = first or (tokens, concepts)
        alike = tokens.shape == first[0].shape
        cosine = f"{torch.cosine_similarity(tokens, first[0], -1).mean():.3f}" if alike else ""
        print_row(name, opening, rate, cosine, f"{np.minimum(concepts, first[1]).sum() / first[1].sum():.0%}")


if __name__ == "__main__":
    with torch_threads(1):
        main()
