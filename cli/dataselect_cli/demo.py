"""`dataselect demo`."""

from typing import Annotated, Any

import typer

import dataselect
from dataselect_cli.extract import Backbone
from dataselect_cli.shared import command


@command(shared=("device", "seed"))
def demo(
    folder: Annotated[str, typer.Argument(help="Where its pool, work and report go.")] = "dataselect-demo",
    backbone: Backbone = None,
    **options: Any,
) -> "dataselect.Outcome":
    """Draw a small long-tailed pool, rank it, and count the rare kinds kept."""
    return dataselect.demo(folder, backbone=backbone, **options)
