"""The one way that this package compiles a numba kernel."""

from collections.abc import Callable
from typing import Any

import numba


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit` without the GIL, cached on disk where a cache can be written.

    Kernels are serial and are spread over cores by `threads.ordered_map`, so they survive a fork.
    """

    def compile_lazily(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(cache=True, nogil=True, **options)(function)
        except RuntimeError:  # a read-only install with no writable home
            return numba.njit(nogil=True, **options)(function)

    return compile_lazily
