"""What surrounds every public command."""

import errno
import functools
from collections.abc import Callable

from dataselect.errors import DataselectError
from dataselect.stages.options import Outcome
from dataselect.work.space import is_full


class EarlyEnd(Exception):
    """Ends a dry run where it would start to work, and a `--part` once its shards are done."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


def command[**Arguments](function: Callable[Arguments, Outcome]) -> Callable[Arguments, Outcome]:
    """Marks a public command: it may end early, and a failing disk is one sentence."""

    @functools.wraps(function)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Outcome:
        try:
            return function(*args, **kwargs)
        except EarlyEnd as end:
            return end.outcome
        except DataselectError:
            raise
        except Exception as error:
            if sentence := _about_the_disk(error):
                raise DataselectError(sentence) from error
            raise

    return guarded


def _about_the_disk(error: Exception) -> str | None:
    where = f" at {name}" if (name := getattr(error, "filename", None)) else ""
    if is_full(error):
        where = where or " under --work, -o or $TMPDIR"
        return f"The disk is full{where}; free some space, and the same command carries on."
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
        return f"{error.strerror}{where}; change the permissions, or choose another --work or -o."
    return None
