"""`dataselect train-sae`."""

from typing import Annotated, Any

import dataselect
from dataselect.sae.settings import KINDS
from dataselect_cli.shared import Source, command, one_of, option


@command()
def train_sae(
    source: Source = None,
    kind: Annotated[str | None, option(help="topk (default), batchtopk or relu.", **one_of(KINDS))] = None,
    latents: Annotated[
        int | None, option(metavar="N", help="The number of concepts. Default: by pool size.")
    ] = None,
    k: Annotated[
        int | None, option("--k", metavar="N", help="Active latents per patch. Default: 32.")
    ] = None,
    steps: Annotated[int | None, option(metavar="N", help="Training steps. Default: by pool size.")] = None,
    output: Annotated[
        str | None, option("-o", "--output", metavar="FILE", help="Save a copy as .safetensors.")
    ] = None,
    saved: Annotated[
        str | None, option("--from", metavar="FILE", help="Use a saved SAE, and its backbone.")
    ] = None,
    **options: Any,
) -> "dataselect.Outcome":
    """Train the sparse autoencoder that finds the pool's visual concepts."""
    return dataselect.train_sae(
        source or (), kind=kind, latents=latents, k=k, steps=steps, output=output, saved=saved, **options
    )
