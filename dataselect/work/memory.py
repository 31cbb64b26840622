"""What a work directory remembers about each pool: its SOURCE, and each stage's last run."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dataselect.work.directory import Work
from dataselect.work.files import read_json, write_json
from dataselect.work.results import digest

POOL = "pool"  # the record of the SOURCE; every other record is named after a stage
UNFINISHED = ".unfinished"  # ends the name of a record that only shields begun work from `clean`


class Memory:
    """One pool's records, read once so that a run beside this one cannot change its settings.

    Each record is a file of its own, so two runs never overwrite each other's stages.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.records: dict[str, Any] = {}
        for path in folder.glob("*.json"):
            try:
                self.records[path.stem] = read_json(path)
            except FileNotFoundError:  # unfinished a moment ago, and finished now
                continue

    @classmethod
    def of(cls, work: Work, root: str) -> "Memory":
        return cls(work.path / "pools" / digest(root))

    @classmethod
    def all(cls, work: Work) -> list["Memory"]:
        """Every remembered pool, the last one used first."""
        files = sorted(work.path.glob(f"pools/*/{POOL}.json"), key=lambda path: -path.stat().st_mtime_ns)
        return [cls(path.parent) for path in files]

    @property
    def pool(self) -> dict[str, Any]:
        return self.records.get(POOL, {})

    def settings(self, stage: str) -> dict[str, Any]:
        """What the stage last ran with; empty if it never ran."""
        return self.records.get(stage, {}).get("settings", {})

    def write(self, name: str, record: Mapping[str, Any]) -> None:
        path, record = self.folder / f"{name}.json", json.loads(json.dumps(record))
        with suppress(FileNotFoundError, PermissionError):  # not there, or another user's
            if read_json(path) == record:
                return os.utime(path)
        self.folder.mkdir(parents=True, exist_ok=True)
        write_json(path, record)

    def forget(self, name: str) -> None:
        (self.folder / f"{name}.json").unlink(missing_ok=True)
