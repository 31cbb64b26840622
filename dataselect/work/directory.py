"""The work directory, and the one way that a result gets into it."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Any

from dataselect.errors import DataselectError
from dataselect.progress import Progress
from dataselect.work.files import read_json, write_json
from dataselect.work.locks import lock, try_lock
from dataselect.work.results import Result
from dataselect.work.scratch import Scratch

FORMAT = 1
MARKER = "dataselect-work.json"
DONE = "result.json"  # written last, so a result is finished exactly when it has one
LOCK = "lock"

Make = Callable[[Scratch], Mapping[str, Any]]
"""Writes a result's files and returns its summary."""


class Work:
    """Nothing is created until `enter` is called."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        chosen = path or os.environ.get("DATASELECT_WORK") or "dataselect-work"
        self.path = Path(chosen).expanduser().absolute()
        if self.path.exists() and not self.path.is_dir():
            raise DataselectError(f"The work directory {self.path} is a file; give --work a folder.")
        if self.exists and (found := self._format()) > FORMAT:
            raise DataselectError(
                f"The work directory {self.path} has format {found} and this release reads up to {FORMAT}; "
                "upgrade dataselect or use another --work."
            )

    def _format(self) -> int:
        try:
            return int(read_json(self.path / MARKER)["format"])
        except (ValueError, KeyError, TypeError):
            raise DataselectError(
                f"{self.path / MARKER} names no format that this release knows; "
                "upgrade dataselect or use another --work."
            ) from None

    @property
    def exists(self) -> bool:
        return (self.path / MARKER).exists()

    def enter(self, progress: Progress, alone: bool = False) -> IO[bytes]:
        """Hold the directory until the returned file is closed. Runs share it; `clean` needs it alone."""
        if not self.exists:
            self.path.mkdir(parents=True, exist_ok=True)
            write_json(self.path / MARKER, {"format": FORMAT})
        waiting = f"Waiting for {'the runs' if alone else 'a clean'} in {self.path} to end."
        return lock(self.path / "dataselect-work.lock", lambda: progress.say(waiting), shared=not alone)

    def folder(self, result: Result) -> Path:
        return self.path / result.name

    def has(self, result: Result) -> bool:
        return os.path.exists(f"{self.path}/{result.name}/{DONE}")

    def summary(self, result: Result) -> dict[str, Any]:
        return read_json(self.folder(result) / DONE)["summary"]

    def lock_file(self, result: Result) -> Path:
        self.folder(result).mkdir(parents=True, exist_ok=True)
        return self.folder(result) / LOCK

    def finish(self, result: Result, summary: Mapping[str, Any]) -> None:
        write_json(self.folder(result) / DONE, {**result.description, "summary": summary})

    def build(self, result: Result, make: Make, progress: Progress, wait: bool = True) -> Path:
        """Lock, look again, make, mark as finished. Returns the result's folder.

        Without `wait`, a result that another run is making is left to it.
        """
        if not self.has(result):
            file, waiting = (
                self.lock_file(result),
                f"Waiting for another run that is at the same {result.stage}.",
            )
            held = lock(file, lambda: progress.say(waiting)) if wait else try_lock(file)
            with held or nullcontext():
                if held and not self.has(result):
                    scratch = Scratch(self.folder(result))
                    self.finish(result, make(scratch))
                    scratch.discard_checkpoint()
        return self.folder(result)
