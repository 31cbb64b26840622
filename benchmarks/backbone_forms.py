"""The default backbone on one core as we run it, compiled, in int8 and on fewer pixels.

Agreement is with the first form, on CUB's images: the cosine of the tokens, and the share of an image's
concepts, by their activation, that the same SAE finds in both. `--quality SET` judges the subsets instead.
"""

import itertools
import time
from unittest import mock

import numpy as np
import torch
from backbone_int8 import load_int8
from common import parser, print_header, print_row
from encode import SPEC, cub_sae
from quality import PROBES, measure
from quality_tables import print_backbones

from dataselect.backbones import Backbone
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


FORMS = {
    "as we run it": lambda: Backbone.load(SPEC, CPU),
    "compiled": compiled,
    "int8": lambda: load_int8(SPEC, CPU),
    "168 pixels": lambda: Backbone.load(ModelSpec.parse(SPEC.name, 168), CPU),
}


def quality(arguments):
    """int8 gets a name of its own, and so its own tokens and SAEs."""
    name, load = f"hf-hub:timm/{SPEC.full_name}", Backbone.load

    def either(spec, device):
        return load_int8(SPEC, device) if spec.name == name else load(spec, device)

    with mock.patch.object(Backbone, "load", either):
        forms = {"as we run it": SPEC.name, "int8": name}
        print_backbones(
            {
                form: measure(arguments.quality, arguments, backbone, ["default"], False, PROBES[:1])
                for form, backbone in forms.items()
            }
        )


def speed(arguments):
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
    options = parser(__doc__)
    options.add_argument("--quality", metavar="SET")
    given = options.parse_args()
    with torch_threads(1):
        (quality if given.quality else speed)(given)
