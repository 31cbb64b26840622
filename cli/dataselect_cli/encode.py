"""`dataselect encode`."""

from typing import Any

import dataselect
from dataselect_cli.shared import Source, command


@command()
def encode(source: Source = None, **options: Any) -> "dataselect.Outcome":
    """Compute every sample's concepts and embedding."""
    return dataselect.encode(source or (), **options)
