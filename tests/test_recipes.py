"""The scripts of docs/recipes.md, and pools that other tools really wrote. Ray's is in test_machines.py."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from colours import NAMES, pixels
from PIL import Image
from pool_files import catalog, encoded, put, put_parquet, put_tar, samples
from recipes import run_script, scripts
from running import CLASSES, patchwork, put_pool, put_shard
from servers import web_server

import dataselect

CLIENTS = Path(sys.prefix, "clients", "bin")
OFFLINE = {"NO_ALBUMENTATIONS_UPDATE": "1", "WANDB_MODE": "disabled", "HF_HUB_OFFLINE": "1", "no_proxy": "*"}
needs_clients = pytest.mark.skipif(
    not (CLIENTS / "img2dataset").exists(),
    reason="`make test` installs img2dataset and datasets in .venv/clients",
)


@pytest.fixture(scope="module")
def models(backbone, clip):
    return {"dinov2-small": backbone, "clip-b32": str(clip)}


def column(path, name="key"):
    return dataselect.read_manifest(str(path)).table[name].to_pylist()


def test_a_folder_with_a_label_table(tmp_path, models):
    wrong = {"5.png", "22.png", "43.png"}
    rows = ["filename,species"]
    for number in range(80):
        name = put(tmp_path / "photos" / f"{number}.png", patchwork(number)).name
        rows.append(f"{name},bird {(number + (name in wrong)) % CLASSES}")
    put(tmp_path / "labels.csv", "\n".join(rows))
    run_script(
        *scripts("A folder with a label table"), tmp_path, {**models, "clip-b32": models["dinov2-small"]}
    )
    clean, kept = (set(column(tmp_path / name)) for name in ("clean.csv", "keep.csv"))
    assert len(clean) > 70 and not clean & wrong
    assert kept < clean and len(kept) == len(clean) // 2
    assert "bird 3" in (tmp_path / "report.html").read_text()


def test_datacomp(tmp_path, models):
    uids = [f"{number * 7919:032x}" for number in range(32)]
    members = {}
    for number, uid in enumerate(uids):
        members |= {f"{number}.png": patchwork(number), f"{number}.json": json.dumps({"uid": uid}).encode()}
    put_tar(tmp_path / "shards" / "0.tar", members)
    put_parquet(
        tmp_path / "metadata" / "a.parquet", {"uid": uids, "clip_l14_similarity_score": [0.2, 0.3] * 16}
    )
    run_script(*scripts("DataComp"), tmp_path, models)
    kept = [f"{high:016x}{low:016x}" for high, low in np.load(tmp_path / "subset.npy").tolist()]
    assert len(kept) == 8 and kept == sorted(kept) and set(kept) < set(uids[1::2])


def test_cron(tmp_path, models):
    def night():
        done = run_script(*scripts("Cron"), tmp_path, models)
        assert done.stdout + done.stderr == ""
        return column(tmp_path / "keep.parquet")

    def settled(path):
        os.utime(path, (time.time() - 3600,) * 2)

    for shard in range(2):
        settled(put_shard(tmp_path / "pool", shard, samples=10))
    young = put_shard(tmp_path / "pool", 2, samples=10)
    first = night()
    settled(young), settled(put(tmp_path / "pool" / "003.tar", "cut off"))
    second = night()
    assert (len(first), len(second), second[:6]) == (6, 9, first)
    log = [json.loads(line) for line in (tmp_path / "nightly.jsonl").read_text().splitlines()]
    assert (log[0]["pending_shards"], list(log[1]["bad_shards"])) == (["002.tar"], ["003.tar"])
    assert log[1]["shards_made"] == {"encode": 1}


def test_slurm(tmp_path, models):
    put_pool(tmp_path / "pool", 4, samples=10)
    run_script("".join(scripts("Slurm")), tmp_path, models)
    assert len(samples(tmp_path / "subset" / "*.tar")) == len(column(tmp_path / "keep.parquet")) == 12


def caption(number):
    return f"a photo of a {NAMES[number % 8]}."


@pytest.fixture
def download_list(tmp_path):
    """cc12m.tsv, with 40 photos on a web server. Every tenth is small, and two more links are dead."""
    for number in range(40):
        photo = Image.fromarray(pixels(number % 8, number)).resize(
            (120, 90) if number % 10 == 0 else (300, 220)
        )
        put(tmp_path / "web" / f"{number}.jpg", encoded(photo))
    with web_server(tmp_path / "web") as server:
        rows = "".join(f"{server.url}/{number}.jpg\t{caption(number)}\n" for number in range(42))
        yield put(tmp_path / "cc12m.tsv", f"url\tcaption\n{rows}")


def as_client(folder, *command):
    settings = {**OFFLINE, "PATH": f"{CLIENTS}:{os.environ['PATH']}", "HF_HOME": str(folder / "hf")}
    done = subprocess.run(command, cwd=folder, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def download(folder, output_format):
    script = (
        scripts("CC12M to open_clip")[0].replace("webdataset", output_format).replace("count 16", "count 1")
    )
    as_client(folder, "sh", "-c", f"{script.strip()} --number_sample_per_shard 30 --thread_count 4")
    table, summary = catalog(folder / "cc12m")
    captions = [
        text for text, has_image in zip(table["caption"], table["has_image"], strict=True) if has_image
    ]
    assert sorted(captions) == sorted(map(caption, range(40)))
    assert summary.label_source is None and len(set(table["shard"])) == 2


@needs_clients
def test_cc12m_from_img2dataset_to_open_clip(tmp_path, models, download_list):
    import webdataset

    download(tmp_path, "webdataset")
    run_script(scripts("CC12M to open_clip")[1], tmp_path, models)
    assert not any(key.endswith("0") for key in column(tmp_path / "clean.parquet"))  # the small ones
    *_, option, pattern = (tmp_path / "torchrun.txt").read_text().splitlines()
    pairs = list(webdataset.WebDataset(pattern, shardshuffle=False).decode("pil").to_tuple("jpg", "txt"))
    assert option == "--train-data" and len(pairs) == len(column(tmp_path / "keep.parquet")) > 0
    assert all(min(image.size) == 256 and text.startswith("a photo") for image, text in pairs)


@needs_clients
@pytest.mark.parametrize("output_format", ["parquet", "files"])
def test_img2datasets_other_formats(tmp_path, download_list, output_format):
    download(tmp_path, output_format)


HUGGING_FACE = """
from pathlib import Path
from datasets import ClassLabel, Dataset, Features, Image, Value
images = [{"bytes": Path(f"{number}.png").read_bytes(), "path": f"{number}.saved"} for number in range(4)]
features = Features(image=Image(), label=ClassLabel(names=["cat", "dog"]), text=Value("string"))
rows = Dataset.from_dict({"image": images, "label": [1, 0, -1, 1], "text": list("abcd")}, features)
for shard in range(2):
    rows.shard(2, shard).to_parquet(f"data/train-0000{shard}-of-00002.parquet")
Dataset.from_dict({"image": ["0.png"]}).cast_column("image", Image()).to_parquet("paths.parquet")
"""


@needs_clients
def test_parquet_that_hugging_face_datasets_wrote(tmp_path):
    images = [put(tmp_path / f"{number}.png", patchwork(number)).read_bytes() for number in range(4)]
    as_client(tmp_path, "python", "-c", HUGGING_FACE)
    table, _ = catalog(tmp_path / "data")
    assert (table["label_name"], table["caption"]) == (["dog", "cat", None, "dog"], list("abcd"))
    assert [sample.image for sample in samples(tmp_path / "data")] == images
    assert any("hold only a path" in note for note in catalog(tmp_path / "paths.parquet")[1].notes)
