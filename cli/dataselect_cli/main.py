"""The `dataselect` command."""

import os
import sys
from typing import Annotated

import typer

from dataselect_cli import (
    build_graph,
    clean,
    demo,
    encode,
    evaluate,
    extract,
    filter,
    mimic_train,
    rank,
    report,
    status,
    train_sae,
)

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

for function in (
    rank.rank,
    filter.filter,
    evaluate.evaluate,
    report.report,
    mimic_train.mimic_train,
    extract.extract,
    train_sae.train_sae,
    encode.encode,
    build_graph.build_graph,
    status.status,
    clean.clean,
    demo.demo,
):
    app.command()(function)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("dataselect"))
        raise typer.Exit


@app.callback()
def dataselect(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Pick the part of a large training set that is worth training on.

    Start with: dataselect rank --ratio 0.3 'shards/*.tar' -o keep.parquet
    """


def main() -> None:
    if not sys.stderr.isatty() or {"-q", "--quiet"} & set(sys.argv):
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    app(prog_name="dataselect")
