"""Running out of disk: noticed before long work, or explained when it happens."""

import errno
import os
import shutil
from pathlib import Path

from dataselect.errors import DataselectError
from dataselect.work.plan import size_in_words

FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
LONG_WORK = 256 << 20  # bytes; with less to write, finding out by trying costs little
SWITCH = "DATASELECT_DISK_CHECK"


def check_space(place: Path, needed: int) -> None:
    """`place` need not exist yet."""
    if needed < LONG_WORK or os.environ.get(SWITCH) == "0":
        return
    disk = shutil.disk_usage(next(folder for folder in (place, *place.parents) if folder.exists()))
    if disk.total and disk.free < needed:  # some network file systems report no size
        raise DataselectError(
            f"This needs about {size_in_words(needed)} in {place}, which has {size_in_words(disk.free)}; "
            f"free some space, choose another disk, or try anyway with {SWITCH}=0."
        )


def is_full(error: BaseException) -> bool:
    """Libraries in C and Rust give the system's words, but no number."""
    return getattr(error, "errno", None) in FULL or any(os.strerror(code) in str(error) for code in FULL)
