"""What lies in a work directory, which of it is still in use, and how it is deleted."""

import os
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from dataselect.work.directory import DONE, Work
from dataselect.work.files import read_json
from dataselect.work.memory import Memory
from dataselect.work.results import DIGEST_LENGTH, Result

FINGERPRINT = re.compile(f"[0-9a-f]{{{DIGEST_LENGTH}}}")
TEMPORARY = re.compile(r"\.[0-9a-f]{32}\.tmp")
POOLS = "pools"


def result_folders(work: Work) -> list[Path]:
    """Every `STAGE/FINGERPRINT`, finished or not. A user's own files in the directory are none of these."""
    return sorted(
        path
        for path in work.path.glob("*/*")
        if FINGERPRINT.fullmatch(path.name) and path.parent.name != POOLS and _is_result(path)
    )


def _is_result(path: Path) -> bool:
    return (path / "lock").exists() or (path / DONE).exists()


def leftovers(work: Work) -> list[Path]:
    """What killed runs were writing or deleting."""
    found = (path for depth in ("", "*/", "*/*/") for path in work.path.glob(f"{depth}.*.tmp"))
    return [path for path in found if TEMPORARY.fullmatch(path.name)]


def name_of(folder: Path) -> str:
    return f"{folder.parent.name}/{folder.name}"


def unused(work: Work, memories: Sequence[Memory]) -> Iterator[Path]:
    """The results that no stage's last run, on any pool, made or stands on."""
    listed: set[str] = set()
    needed: set[str] = set()
    for memory in memories:
        own = {name for record in memory.records.values() for name in record.get("results", ())}
        listed |= own
        # Two commands may use two models' features, and only the later one's shards are listed.
        needed |= {
            name for record in memory.records.values() for name in record.get("needs", {}).values()
        } - own
    for folder in result_folders(work):
        if name_of(folder) not in listed and not needed & {name_of(folder), _family(folder)}:
            yield folder


def _family(folder: Path) -> str | None:
    """The name that all of a per-shard stage's results with these settings share."""
    if not (folder / DONE).exists():
        return None
    found = read_json(folder / DONE)
    inputs = {name: value for name, value in found["inputs"].items() if name != "shard"}
    return Result(found["stage"], found["version"], found["settings"], inputs).name


def disk_used(path: Path) -> int:
    """Bytes. A file that a run renames meanwhile counts as nothing."""
    try:
        if not path.is_dir():
            return path.stat().st_size
        return sum(disk_used(Path(entry)) for entry in list(os.scandir(path)))
    except FileNotFoundError:
        return 0


def delete(path: Path) -> None:
    """A folder is renamed first, so that a kill cannot leave half a result under its name."""
    if path.is_dir():
        shutil.rmtree(path.rename(path.with_name(f".{uuid.uuid4().hex}.tmp")))
    else:
        path.unlink(missing_ok=True)
