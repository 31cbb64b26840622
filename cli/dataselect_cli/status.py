"""`dataselect status`."""

from collections.abc import Iterator, Mapping
from typing import Any

import dataselect
from dataselect.errors import counted
from dataselect_cli.shared import command
from dataselect_cli.terminal import printable

REJECTS_SHOWN = 10
SETTINGS_SHOWN = ("backbone", "model", "kind", "latents", "space", "neighbors", "method", "task", "reference")
SHARD_NEWS = {
    "unread": "New, changed or unreadable",
    "pending": "Still being written",
    "vanished": "Vanished",
}


def _render(outcome: "dataselect.Outcome") -> None:
    from dataselect.work.plan import size_in_words

    summary = outcome.summary
    if not summary["pools"]:
        print(printable(f"Nothing has run in {outcome.path}."))
        return
    lines = [line for pool in summary["pools"] for line in (*_pool_lines(pool), "")]
    largest = ", ".join(f"{stage} {size_in_words(size)}" for stage, size in list(summary["disk"].items())[:3])
    lines.append(f"{outcome.path} holds {size_in_words(sum(summary['disk'].values()))} ({largest}).")
    if summary["unused"]:
        lines.append(f"`dataselect clean` would free {size_in_words(summary['unused'])}.")
    print("\n".join(map(printable, lines)))


def _pool_lines(pool: Mapping[str, Any]) -> Iterator[str]:
    if "problem" in pool:
        yield f"{pool['root']}: {pool['problem']}"
    else:
        yield f"{pool['root']}: {counted(pool['samples'], 'sample')} in {counted(pool['shards'], 'shard')}"
    for name, news in SHARD_NEWS.items():
        if shards := pool.get(name):
            yield f"  {news}: {counted(len(shards), 'shard')}, such as {shards[0]}"
    for stage in pool["stages"]:
        settings = (f"{name} {value}" for name in SETTINGS_SHOWN if (value := stage["settings"].get(name)))
        yield f"  {stage['stage']:<16} {stage['state']:<11} {stage['why'] or ', '.join(settings)}".rstrip()
    if rejects := pool["rejects"]:
        more = f" (the first {REJECTS_SHOWN}; --json has all)" if len(rejects) > REJECTS_SHOWN else ""
        yield f"  Rejected: {counted(len(rejects), 'sample')}{more}"
        yield from ("    {shard} {key}: {reason}".format(**reject) for reject in rejects[:REJECTS_SHOWN])


@command(shared=("work",), render=_render)
def status(**options: Any) -> "dataselect.Outcome":
    """Show what is done, stale or rejected, and the disk that it takes."""
    return dataselect.status(**options)
