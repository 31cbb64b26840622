"""Training on a manifest straight from the pool's shards, with no copy."""

import os
import random
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dataselect.errors import DataselectError, counted
from dataselect.manifests.formats import read_manifest
from dataselect.manifests.model import Manifest
from dataselect.manifests.originals import Picks, find_picks, locate_shards
from dataselect.pool.urls import redact

if TYPE_CHECKING:
    import webdataset


def open_subset(
    manifest: Manifest | str | os.PathLike[str],
    root: str | os.PathLike[str] | None = None,
    *,
    shardshuffle: bool = False,
) -> "webdataset.FluidWrapper":
    """A WebDataset pipeline of the manifest's samples, undecoded. `root` is where the pool is now.

    The shards are split over the ranks of a distributed run, and then over a DataLoader's workers.
    """
    import webdataset

    manifest = manifest if isinstance(manifest, Manifest) else read_manifest(os.fspath(manifest))
    manifest = replace(manifest, root=manifest.root if root is None else os.fspath(root))
    picks = _find(manifest)
    # webdataset's own opener runs `pipe:` names and puts URLs into a shell, so no name is handed to it.
    stages = [webdataset.split_by_node, webdataset.split_by_worker, *[_shuffled] * shardshuffle, _samples]
    return webdataset.FluidWrapper(picks).compose(*stages)


def _find(manifest: Manifest) -> list[Picks]:
    picks = find_picks(manifest.table, locate_shards(manifest), manifest.shards)
    if not picks:
        raise DataselectError(f"No row of the manifest is in {redact(str(manifest.root))}: check `root`.")
    _report(len(manifest) - sum(len(pick.table) for pick in picks), "the pool")
    return picks


def _shuffled(picks: Iterable[Picks]) -> list[Picks]:
    """A DataLoader seeds `random` anew for each worker and epoch."""
    mine = list(picks)
    return random.sample(mine, len(mine))


def _samples(picks: Iterable[Picks]) -> Iterator[dict[str, Any]]:
    wanted = total = 0
    for pick in picks:
        wanted, found = len(pick.table["key"].unique()), 0
        for _, key, members in pick.read({}):
            found += 1
            yield {**members, "__key__": key, "__url__": redact(pick.shard.url)}
        _report(wanted - found, pick.shard.name)
        total += found
    if wanted and not total:
        raise DataselectError("The shards hold none of the manifest's keys: check `root`.")


def _report(lacking: int, place: str) -> None:
    if lacking:
        warnings.warn(f"Not in {place}: {counted(lacking, 'row')} of the manifest.", stacklevel=2)
