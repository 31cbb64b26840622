"""`dataselect build-graph`."""

from typing import Annotated, Any

import dataselect
from dataselect.graph.settings import SPACES, GraphSettings
from dataselect_cli.shared import Exclude, PerClass, Source, Within, command, one_of, option


@command()
def build_graph(
    source: Source = None,
    neighbors: Annotated[
        int | None, option(metavar="N", help=f"Per sample. Default: {GraphSettings.neighbors}.")
    ] = None,
    space: Annotated[str | None, option(help="dense (default) or concepts.", **one_of(SPACES))] = None,
    exact: Annotated[bool, option("--exact", help="Search exactly, however large the pool.")] = False,
    per_class: PerClass = True,
    within: Within = None,
    exclude: Exclude = None,
    **options: Any,
) -> "dataselect.Outcome":
    """Find each sample's nearest neighbours."""
    return dataselect.build_graph(
        source or (),
        neighbors=neighbors,
        space=space,
        exact=exact,
        per_class=per_class,
        within=within,
        exclude=exclude,
        **options,
    )
