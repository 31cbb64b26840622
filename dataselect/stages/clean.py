"""`clean`: the only command that deletes results."""

from collections import Counter
from contextlib import nullcontext
from pathlib import Path

from dataselect.progress import Progress, Silent
from dataselect.stages.options import Outcome, PathLike
from dataselect.stages.run import command
from dataselect.work import inventory
from dataselect.work.directory import Work
from dataselect.work.memory import Memory


@command
def clean(
    *,
    tokens: bool = False,
    everything: bool = False,
    work: PathLike | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> Outcome:
    """Delete what no stage's last run uses; also the patch `tokens`, or `everything` (`--all`).

    It waits until no run is using the work directory.
    """
    directory, freed = Work(work), Counter[str]()
    if directory.exists:
        with nullcontext() if dry_run else directory.enter(progress or Silent(), alone=True):
            for path, kind in _unwanted(directory, tokens, everything).items():
                freed[kind] += inventory.disk_used(path)
                if not dry_run:
                    inventory.delete(path)
    summary = {"command": "clean", "path": str(directory.path), "dry_run": dry_run, "freed": dict(freed)}
    return Outcome(str(directory.path), summary)


def _unwanted(work: Work, tokens: bool, everything: bool) -> dict[Path, str]:
    memories = Memory.all(work)
    folders = list(inventory.unused(work, [] if everything else memories))
    if tokens:
        folders += [folder for folder in inventory.result_folders(work) if folder.parent.name == "tokens"]
    return {
        **{path: "half-written files" for path in inventory.leftovers(work)},
        **{memory.folder: "remembered settings" for memory in memories if everything},
        **{folder: folder.parent.name for folder in folders},
    }
