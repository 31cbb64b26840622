"""`dataselect filter`."""

from typing import Annotated, Any

import dataselect
from dataselect.mimic.settings import VOTES_HELP
from dataselect_cli.shared import WITH_PART, Count, Exclude, Output, Ratio, Source, Within, command, option

Mimic = Annotated[bool, option("--mimic", help="Drop samples whose label or caption is judged wrong.")]
Where = Annotated[str | None, option(metavar="SQL", help="A condition on fields and scores: 'width >= 200'.")]
Dedup = Annotated[bool, option("--dedup", help="Keep the best of each group of near-copies.")]
Unlike = Annotated[list[str] | None, option(metavar="SOURCE", help="Drop near-copies of these images.")]
Votes = Annotated[str | None, option(metavar="NAMES", help=VOTES_HELP)]
ShardSize = Annotated[int | None, option(metavar="N", help="Samples per shard of -o DIR/. Default: 10,000.")]


@command(WITH_PART)
def filter(
    source: Source = None,
    mimic: Mimic = False,
    where: Where = None,
    dedup: Dedup = False,
    unlike: Unlike = None,
    ratio: Ratio = None,
    count: Count = None,
    output: Output = None,
    within: Within = None,
    exclude: Exclude = None,
    votes: Votes = None,
    shard_size: ShardSize = None,
    **options: Any,
) -> "dataselect.Outcome":
    """Keep the samples that pass some rules, as a manifest or as new shards."""
    return dataselect.filter(
        source or (),
        mimic=mimic,
        where=where,
        dedup=dedup,
        unlike=unlike or None,
        ratio=ratio,
        count=count,
        output=output,
        within=within,
        exclude=exclude,
        votes=votes,
        shard_size=shard_size,
        **options,
    )
