"""What every command takes, and what it returns."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict, Union

from dataselect.errors import UsageError
from dataselect.progress import Progress
from dataselect.work.sharing import Part

if TYPE_CHECKING:
    from dataselect.manifests.model import Manifest

PathLike = str | os.PathLike[str]
Source = PathLike | Sequence[PathLike]
"""Paths, folders, globs, brace ranges or URLs. Empty for the remembered pool."""
GivenManifest = Union[PathLike, "Manifest"]


class Options(TypedDict, total=False):
    """The keywords that all commands share. None means not given."""

    work: PathLike | None
    device: str | None
    seed: int | None
    workers: int | None
    label: str | None
    caption: str | None
    metadata: Source | None
    on: str | None
    class_names: PathLike | None
    min_age: float | None  # seconds
    max_bad_shards: int | None
    allow_missing: bool
    part: str | None  # I/N
    ray: str | None  # a cluster's address
    dry_run: bool
    no_build: bool
    progress: Progress | None


@dataclass(frozen=True)
class Outcome:
    path: str | None  # of the finished result; None after a dry run
    summary: Mapping[str, Any]  # what `--json` prints
    manifest: "Manifest | None" = None


def check_options(options: Options) -> None:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    if (part := options.get("part")) is not None:
        Part.parse(part)
        if options.get("ray") is not None:
            raise UsageError("--part and --ray are two ways to share the same work; drop one of them.")
    for name, least in (("seed", 0), ("workers", 1), ("min_age", 0), ("max_bad_shards", 0)):
        value: Any = options.get(name)
        if value is not None and not least <= value < 2**32:
            raise UsageError(
                f"--{name.replace('_', '-')} must be {least} or more and under 2^32, not {value}."
            )


def given(**values: Any) -> dict[str, Any]:
    """The options that were typed."""
    return {name: value for name, value in values.items() if value is not None}


def paths(source: Source | None) -> list[str]:
    many = [source] if isinstance(source, str | os.PathLike) else source or []
    return [os.fspath(path) for path in many]
