"""A work directory, an SAE and a manifest of format version 1 open whole, in every later release."""

import json
import shutil
from datetime import UTC, datetime
from pathlib import Path

import fsspec
import numpy as np
import pytest

import dataselect

FILES = Path(__file__).parent / "version_1"
SOURCE = "memory://version-1/*.tar"


def mount_pool():
    memory = fsspec.filesystem("memory")
    for shard in (FILES / "pool").iterdir():
        memory.pipe(name := f"/version-1/{shard.name}", shard.read_bytes())
        memory.store[name].created = datetime(2020, 1, 1, tzinfo=UTC)


def probe_concepts():
    """What the SAE finds in some fixed tokens."""
    import torch

    from dataselect.sae.model import Sae

    sae, _ = Sae.from_bytes((FILES / "sae.safetensors").read_bytes())
    tokens = torch.arange(8.0 * sae.width).sin().reshape(2, 4, sae.width)
    concepts = sae.concepts(tokens)
    return np.concatenate([concepts.latents, concepts.values])


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Sets the work directory up. No backbone can be loaded, so all that one gave must come from there."""
    monkeypatch.delattr("dataselect.backbones.Backbone.load")
    shutil.copytree(FILES / "work", tmp_path / "work")
    mount_pool()
    return json.loads((FILES / "expected.json").read_text())


def test_the_work_directory(expected, tmp_path):
    (pool,) = dataselect.status().summary["pools"]
    assert (pool["samples"], pool["unread"]) == (16, [])
    assert {"train-sae", "encode", "build-graph", "rank", "mimic-train"} <= {
        row["stage"] for row in pool["stages"]
    }
    settings = next(row["settings"] for row in pool["stages"] if row["stage"] == "rank")
    assert settings["method"] == "coverage"
    assert len(dataselect.rank(ratio=0.5).manifest) == 8
    assert dataselect.rank(count=4, method="k-center").summary["made"].keys() == {"rank"}
    assert len(dataselect.filter(mimic=True, count=12).manifest) == 12


def test_the_sae(expected):
    np.testing.assert_allclose(probe_concepts(), expected["concepts"], rtol=0.02)
    assert dataselect.train_sae(saved=FILES / "sae.safetensors").summary["made"].keys() == {"train-sae"}


def test_the_manifest(expected, tmp_path):
    manifest = dataselect.read_manifest(str(FILES / "keep.parquet"))
    assert manifest.table.to_pylist() == expected["rows"]
    assert (manifest.sources, list(manifest.shards)) == ((SOURCE,), ["000.tar", "001.tar"])
    assert manifest.recipe["extract"]["backbone"] == "dinov2-small"
    assert dataselect.filter(within=manifest, output=f"{tmp_path}/out/").summary["kept"] == 8
