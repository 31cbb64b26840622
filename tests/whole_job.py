"""Every stage on a tiny pool, run once undisturbed, for comparison with runs that suffer faults."""

import json
import shutil
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import safetensors
from pool_files import put
from processes import Fault, run
from running import put_pool

OLD_OUTPUTS = {
    "keep.parquet": {"": b"last night's"},
    "clean.csv": {"": b"last night's"},
    "out": {"00000.tar": b"last night's", "dataselect.json": b'{"files": ["00000.tar"]}'},
}
SHARDS, SAMPLES = 4, 8


def commands(pool, backbone):
    return {
        "extract": ["extract", pool, "--backbone", backbone],
        "train-sae": ["train-sae", "--steps", 8, "--latents", 64, "--k", 4],
        "rank": ["rank", "--ratio", 0.5, "-o", "keep.parquet"],
        "export": ["filter", "--within", "keep.parquet", "-o", "out/", "--shard-size", 5],
        "mimic-train": ["mimic-train", "--model", backbone, "--epochs", 2],
        "filter": ["filter", "--mimic", "--ratio", 0.75, "-o", "clean.csv"],
    }


@dataclass(frozen=True)
class Moment:
    command: str
    stage: str
    change: int  # counted within the stage
    gap: float  # seconds until the next change, in the undisturbed run

    def fault(self, action, into_gap=0):
        return Fault(self.stage, action, self.change, into_gap * self.gap)


@dataclass
class WholeJob:
    home: Path
    pool: Path
    commands: dict
    moments: list = field(default_factory=list)  # one before each change to the disk

    @classmethod
    def run_in(cls, home, backbone):
        pool = put_pool(home / "pool", SHARDS, samples=SAMPLES)
        job = cls(home, pool, commands(pool, backbone))
        for name, files in OLD_OUTPUTS.items():
            for file, data in files.items():
                put(job.finished / name / file, data)
        for name, arguments in job.commands.items():
            shutil.copytree(job.finished, home / f"before {name}")
            changes, counts = run(job.finished, *arguments).changes, Counter()
            for (stage, start), (_, end) in zip(changes, [*changes[1:], changes[-1]], strict=True):
                job.moments.append(Moment(name, stage, counts[stage], max(end - start, 0)))
                counts[stage] += 1
        return job

    @property
    def finished(self):
        return self.home / "finished"

    def before(self, command, folder):
        """Fill `folder` with what the job had made when `command` began."""
        return shutil.copytree(self.home / f"before {command}", folder, dirs_exist_ok=True)

    def by_stage(self):
        stages = {}
        for moment in self.moments:
            stages.setdefault(moment.stage, []).append(moment)
        return stages

    def check_nothing_partial(self, folder):
        for path in (folder / "work").rglob("[!.]*"):
            if path.suffix in READERS and not any(part.startswith(".") for part in path.parts[-3:]):
                READERS[path.suffix](path)
        for name, old in OLD_OUTPUTS.items():
            is_between_renames = name == "out" and any(folder.glob(".dataselect-staging-*/old"))
            assert is_between_renames or contents(folder / name) in (old, contents(self.finished / name))

    def check_same(self, folder, names=tuple(OLD_OUTPUTS)):
        for name in names:
            assert contents(folder / name) == contents(self.finished / name), name


READERS = {
    ".parquet": lambda path: pq.ParquetFile(path).read(),
    ".json": lambda path: json.loads(path.read_bytes()),
    ".safetensors": lambda path: safetensors.deserialize(path.read_bytes()),
    ".npz": lambda path: dict(np.load(path)),
}


def contents(path):
    if path.is_dir():
        return {file.name: file.read_bytes() for file in path.iterdir()}
    return {"": path.read_bytes()} if path.exists() else None


def finished_files(folder):
    """The inode and time of each stored part, and of each file of a finished result."""
    work = folder / "work"
    files = [file for done in work.glob("*/*/result.json") for file in done.parent.glob("[!.]*")]
    return {
        path: (path.stat().st_ino, path.stat().st_mtime_ns)
        for path in (*files, *work.glob("*/*/part-*"))
        if path.name != "checkpoint.npz"
    }
