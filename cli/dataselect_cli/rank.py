"""`dataselect rank`."""

from typing import Annotated, Any

import dataselect
from dataselect.ranking.settings import METHODS, UTILITIES, RankSettings
from dataselect_cli.extract import Backbone
from dataselect_cli.shared import (
    Count,
    Exclude,
    Output,
    PerClass,
    Ratio,
    Source,
    Within,
    command,
    one_of,
    option,
)

DEFAULTS = RankSettings()


def _tuning(name: str, help: str, **details: Any) -> Any:
    return option(help=f"{help} Default: {getattr(DEFAULTS, name)}.", panel="Method", **details)


@command()
def rank(
    source: Source = None,
    ratio: Ratio = None,
    count: Count = None,
    output: Output = None,
    keep: Annotated[str | None, option(metavar="MANIFEST", help="Put this earlier selection first.")] = None,
    within: Within = None,
    exclude: Exclude = None,
    per_class: PerClass = True,
    backbone: Backbone = None,
    method: Annotated[str | None, _tuning("method", f"{', '.join(METHODS)}.", **one_of(METHODS))] = None,
    typical: Annotated[
        float | None,
        option(
            metavar="SHARE", help="The share of typical picks. Default: by labels and budget.", panel="Method"
        ),
    ] = None,
    beta: Annotated[float | None, _tuning("beta", "The strength of local support.", metavar="X")] = None,
    support_neighbors: Annotated[
        int | None, _tuning("support_neighbors", "Neighbours that lend it.", metavar="N")
    ] = None,
    utility: Annotated[
        str | None, _tuning("utility", f"{', '.join(UTILITIES)}.", **one_of(UTILITIES))
    ] = None,
    normalize_similarities: Annotated[
        bool, option(" /--raw-similarities", help="Weight support by plain cosines.", panel="Method")
    ] = True,
    preset: Annotated[
        str | None, option(help="paper: the method as published.", panel="Method", **one_of(["paper"]))
    ] = None,
    **options: Any,
) -> "dataselect.Outcome":
    """Rank the pool so that rare concepts stay covered, and keep the best part."""
    return dataselect.rank(
        source or (),
        ratio=ratio,
        count=count,
        output=output,
        keep=keep,
        within=within,
        exclude=exclude,
        per_class=per_class,
        backbone=backbone,
        method=method,
        typical=typical,
        beta=beta,
        support_neighbors=support_neighbors,
        utility=utility,
        normalize_similarities=normalize_similarities,
        preset=preset,
        **options,
    )
