"""`dataselect extract`."""

from typing import Annotated, Any

import dataselect
from dataselect.model_names import DEFAULT_BACKBONE, SHORT_NAMES
from dataselect_cli.shared import Source, command, one_of, option

Backbone = Annotated[
    str | None,
    option(
        help=f"{DEFAULT_BACKBONE} (default), dinov3, clip, siglip, a timm ViT, ARCH:WEIGHTS, or a folder.",
        **one_of(list(SHORT_NAMES)),
    ),
]


@command()
def extract(
    source: Source = None,
    backbone: Backbone = None,
    image_size: Annotated[int | None, option(metavar="PIXELS", help="The side of the model's input.")] = None,
    tokens: Annotated[
        int | None, option(metavar="N", help="The most patch tokens to store. Default: 100M.")
    ] = None,
    **options: Any,
) -> "dataselect.Outcome":
    """Store patch features of a sample of the pool, to train the SAE on."""
    backbone = backbone or DEFAULT_BACKBONE
    return dataselect.extract(
        source or (), backbone=backbone, image_size=image_size, tokens=tokens, **options
    )
