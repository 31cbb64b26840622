"""Write the files of format version 1 that every later release must open.

Run it only until that version is released: `python tests/version_1/write.py`. It needs dinov2-small; the
test does not. The pool lies in `memory://`, so no machine's paths or times get into the files.
"""

import json
import shutil
import sys
from pathlib import Path

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

from running import put_pool  # noqa: E402
from test_version_1 import SOURCE, mount_pool, probe_concepts  # noqa: E402

import dataselect  # noqa: E402


def main():
    for folder in ("pool", "work"):
        shutil.rmtree(HERE / folder, ignore_errors=True)
    put_pool(HERE / "pool", shards=2, samples=8)
    mount_pool()
    work = {"work": HERE / "work"}
    dataselect.extract(SOURCE, backbone="dinov2-small", image_size=56, **work)
    dataselect.train_sae(latents=16, k=2, steps=20, output=HERE / "sae.safetensors", **work)
    kept = dataselect.rank(ratio=0.5, output=HERE / "keep.parquet", **work).manifest
    dataselect.mimic_train(model="dinov2-small", epochs=2, **work)
    dataselect.clean(tokens=True, **work)
    expected = {"rows": kept.table.to_pylist(), "concepts": probe_concepts().tolist()}
    (HERE / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    main()
