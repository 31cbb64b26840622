"""The options that commands share, and the frame that turns a library call into output and an exit code."""

import functools
import inspect
import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dataselect.errors import UsageError
from dataselect_cli.exits import exit_codes
from dataselect_cli.terminal import reporter, reserve_stdout, say

if TYPE_CHECKING:
    from dataselect.stages.options import Outcome


def option(*names: str, help: str, panel: str | None = None, **details: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **{"show_default": False, **details})


def one_of(choices: Sequence[str]) -> dict[str, Any]:
    """Details for an option whose choices the library checks and the shell completes."""
    return {"metavar": "NAME", "autocompletion": lambda: list(choices)}


Source = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[SOURCE]...",
        help="Tars, Parquet files or image folders: paths, globs, braces or URLs. Default: the last pool.",
        show_default=False,
    ),
]
Output = Annotated[
    str | None,
    option(
        "-o",
        "--output",
        metavar="PATH",
        help=".parquet, .csv, .tsv, .jsonl, .npy, DIR/ for shards, or - for TSV.",
    ),
]
Ratio = Annotated[str | None, option(metavar="SHARE", help="The share to keep, such as 0.3.")]
Count = Annotated[int | None, option(metavar="N", help="The number of samples to keep.")]
Within = Annotated[
    str | None, option(metavar="MANIFEST", help="Only its samples; - reads its path from stdin.")
]
Exclude = Annotated[str | None, option(metavar="MANIFEST", help="Leave out its samples.")]
PerClass = Annotated[bool, option(" /--no-per-class", help="Ignore labels: treat the pool as one class.")]

_POOL, _RUN = "Pool", "Run"
_SHARED: dict[str, tuple[Any, Any]] = {
    "label": (str | None, option(metavar="FIELD", help="The field that holds labels.", panel=_POOL)),
    "caption": (str | None, option(metavar="FIELD", help="The field that holds captions.", panel=_POOL)),
    "metadata": (
        list[str] | None,
        option(metavar="FILE", help="CSV or Parquet to join; repeat or glob.", panel=_POOL),
    ),
    "on": (str | None, option(metavar="COLUMN", help="The column to join --metadata on.", panel=_POOL)),
    "class_names": (str | None, option(metavar="FILE", help="Names for integer labels.", panel=_POOL)),
    "min_age": (
        str | None,
        option(metavar="TIME", help="Leave younger shards for later: 90s, 10m, 2h.", panel=_POOL),
    ),
    "max_bad_shards": (
        int | None,
        option(metavar="N", help="Go on without up to N bad shards.", panel=_POOL),
    ),
    "allow_missing": (
        bool,
        option("--allow-missing", help="Go on though shards have vanished.", panel=_POOL),
    ),
    "work": (
        str | None,
        option(metavar="DIR", help="Default: $DATASELECT_WORK or ./dataselect-work.", panel=_RUN),
    ),
    "device": (str | None, option(metavar="NAME", help="auto (default), cpu, cuda or cuda:N.", panel=_RUN)),
    "workers": (str | None, option(metavar="N", help="Threads. Default: auto, one per core.", panel=_RUN)),
    "ray": (str | None, option(metavar="ADDRESS", help="Do shard-wise work on a Ray cluster.", panel=_RUN)),
    "part": (str | None, option(metavar="I/N", help="Do one of N shares of the shards, from 0.", panel=_RUN)),
    "seed": (int | None, option(metavar="N", help="Default: 0.", panel=_RUN)),
    "dry_run": (bool, option("--dry-run", help="Print what would be made, and stop.", panel=_RUN)),
    "no_build": (bool, option("--no-build", help="Fail rather than make an earlier stage.", panel=_RUN)),
    "json": (bool, option("--json", help="Print the run's summary instead of the path.", panel=_RUN)),
    "quiet": (bool, option("--quiet", "-q", help="No progress or messages.", panel=_RUN)),
    "debug": (bool, option("--debug", help="Show the traceback of an error.", panel=_RUN)),
}
ALWAYS = ("json", "quiet", "debug")
WITH_PART = tuple(_SHARED)  # for the commands whose main work goes shard by shard
USUAL = tuple(name for name in _SHARED if name != "part")

Command = Callable[..., "Outcome"]


def command(
    shared: Sequence[str] = USUAL, render: Callable[["Outcome"], None] | None = None
) -> Callable[[Command], Callable[..., None]]:
    """Give a command the `shared` options, which arrive in its `**options` as the library takes them.

    `render` replaces the printing of the result's path.
    """

    def frame(function: Command) -> Callable[..., None]:
        @functools.wraps(function)
        def framed(**values: Any) -> None:
            as_json, quiet, debug = (values.pop(name) for name in ALWAYS)
            with exit_codes(debug):
                if as_json and values.get("output") == "-":
                    raise UsageError("--json and -o - both write to stdout; drop one of them.")
                stdout = reserve_stdout()
                outcome = function(**_converted(values), progress=reporter(quiet))
                with redirect_stdout(stdout):
                    (_print_json if as_json else render or print_result)(outcome)
                stdout.flush()

        own = [
            each for each in inspect.signature(function).parameters.values() if each.kind != each.VAR_KEYWORD
        ]
        parameters = [*own, *(_parameter(name) for name in _SHARED if name in (*shared, *ALWAYS))]
        framed.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        framed.__annotations__ = {each.name: each.annotation for each in parameters}
        return framed

    return frame


def _parameter(name: str) -> inspect.Parameter:
    kind, details = _SHARED[name]
    default = False if kind is bool else None
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, details]
    )


def _converted(values: dict[str, Any]) -> dict[str, Any]:
    if (workers := values.get("workers")) is not None:
        if workers != "auto" and not workers.isdecimal():
            raise UsageError(f"--workers {workers} is neither a number nor auto.")
        values["workers"] = None if workers == "auto" else int(workers)
    if (age := values.get("min_age")) is not None:
        if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smhd]?)", age.strip())):
            raise UsageError(f"--min-age {age} is not a time; write it as 90s, 10m, 2h or 1d.")
        values["min_age"] = float(found[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[found[2]]
    return values


def _print_json(outcome: "Outcome") -> None:
    print(json.dumps(outcome.summary))


def print_result(outcome: "Outcome") -> None:
    """The path on stdout. A dry run's plan goes to stderr, so that a pipe behind it gets no path."""
    from dataselect.work.plan import disk_in_words, size_in_words

    if (plan := outcome.summary.get("plan")) is not None:
        for step in plan:
            why = f"  ({step['why']})" if step["why"] else ""
            say(f"  {step['stage']:<12} {size_in_words(step['bytes']):>9}{why}")
        say(f"Would make these, in {disk_in_words(plan, 'of disk')}." if plan else "Nothing to make.")
    elif outcome.path not in (None, "-"):
        sys.stdout.buffer.write(os.fsencode(f"{outcome.path}\n"))
