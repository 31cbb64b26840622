"""Running the real command on small pools of coloured pictures."""

import subprocess
import sys

import numpy as np
from PIL import Image
from pool_files import encoded, put_tar

COMMAND = [sys.executable, "-m", "dataselect_cli"]
CLASSES = 4


def cli(*arguments, code=0, **options):
    """The finished process, whose exit code is checked."""
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == code, done.stderr
    return done


def patchwork(number):
    """A PNG of 4×4 squares around the colour of class `number % CLASSES`."""
    colour = np.random.default_rng(number % CLASSES).integers(60, 196, 3)
    squares = colour + np.random.default_rng(1000 + number).integers(-60, 60, (4, 4, 3))
    return encoded(Image.fromarray(squares.astype(np.uint8)).resize((32, 32), Image.NEAREST), "PNG")


def put_shard(folder, shard, samples=40, labels=True):
    members = {}
    for number in range(shard * samples, (shard + 1) * samples):
        members[f"{number:05}.png"] = patchwork(number)
        if labels:
            members[f"{number:05}.cls"] = b"%d" % (number % CLASSES)
    return put_tar(folder / f"{shard:03}.tar", members)


def put_pool(folder, shards=3, **options):
    for shard in range(shards):
        put_shard(folder, shard, **options)
    return folder
