"""A night with nothing new: `rank` over many finished shards, beside only listing them.

The shards are tiny and so is the backbone, since neither is read that night. The first run is kept in --work.
"""

import io
import os
import resource
import subprocess
import sys
import tarfile
import time

import numpy as np
from common import parser, print_header, print_row
from PIL import Image

LISTING = "import os, sys; [file.stat() for file in os.scandir(sys.argv[1])]"


def write_shards(folder, count):
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    for shard in range(count):
        with tarfile.open(folder / f"{shard:05}.tar", "w") as tar:
            for key in range(2):
                Image.fromarray(random.integers(256, size=(8, 8, 3), dtype="u1")).save(
                    png := io.BytesIO(), "PNG"
                )
                member = tarfile.TarInfo(f"{key}.png")
                member.size = png.tell()
                tar.addfile(member, io.BytesIO(png.getvalue()))


def write_backbone(folder):
    import timm
    import torch

    torch.manual_seed(0)
    model = timm.create_model("test_vit", img_size=32, depth=1)
    model.pretrained_cfg["input_size"] = (3, 32, 32)
    timm.models.save_for_hf(model, folder, model_args={"img_size": 32, "depth": 1}, safe_serialization=True)


def seconds(*arguments):
    """On the clock, and of CPU."""
    started, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used


def main():
    options = parser(__doc__)
    options.add_argument("--shards", type=int, default=10_000)
    arguments = options.parse_args()
    home = arguments.work / f"nights-{arguments.shards}"
    if not home.exists():
        write_shards(home / "pool", arguments.shards)
        write_backbone(home / "backbone")
    os.environ["DATASELECT_WORK"] = str(home / "work")
    night = ("-m", "dataselect_cli", "rank", home / "pool", "--ratio", 0.3, "-o", home / "keep.parquet")
    seconds(*night, "--backbone", home / "backbone")
    print_header(f"{arguments.shards:,} shards", "seconds", "CPU seconds")
    for name, command in (("listing", ("-c", LISTING, home / "pool")), ("a night", (*night, "--quiet"))):
        print_row(name, *zip(*(seconds(*command) for _ in range(5)), strict=True))


if __name__ == "__main__":
    main()
