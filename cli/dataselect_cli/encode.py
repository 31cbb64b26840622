"""`dataselect encode`."""

from typing import Any

import dataselect
from dataselect_cli.shared import WITH_PART, Source, command


@command(WITH_PART)
def encode(source: Source = None, **options: Any) -> "dataselect.Outcome":
    """Compute every sample's concepts and embedding."""
    return dataselect.encode(source or (), **options)
