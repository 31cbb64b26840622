"""`dataselect report`."""

from typing import Annotated, Any

import typer

import dataselect
from dataselect.reporting.settings import TEST_IMAGES
from dataselect_cli.shared import Source, command, option


@command()
def report(
    manifest: Annotated[
        str,
        typer.Argument(
            metavar="MANIFEST", help="The subset; - reads its path from stdin.", show_default=False
        ),
    ],
    source: Source = None,
    output: Annotated[
        str | None,
        option("-o", "--output", metavar="PAGE", help="An .html file, or -. Default: in the work directory."),
    ] = None,
    concepts: Annotated[
        bool, option(" /--no-concepts", help="Leave out all that needs a backbone and an SAE.")
    ] = True,
    test_images: Annotated[
        int | None, option(metavar="N", help=f"Test images to find concepts in. Default: {TEST_IMAGES}.")
    ] = None,
    within: Annotated[str | None, option(metavar="MANIFEST", help="Compare with its samples only.")] = None,
    exclude: Annotated[str | None, option(metavar="MANIFEST", help="Compare without its samples.")] = None,
    **options: Any,
) -> "dataselect.Outcome":
    """Write one HTML page on what a manifest keeps, beside random subsets."""
    return dataselect.report(
        manifest,
        output,
        source=source or (),
        concepts=concepts,
        test_images=test_images,
        within=within,
        exclude=exclude,
        **options,
    )
