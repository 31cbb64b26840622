"""Errors meant for users. Each message is one sentence that names the cause and the way out."""


class DataselectError(Exception):
    """The run cannot go on. The command exits with 1."""


class UsageError(DataselectError):
    """An option's value is wrong whatever the data is. The command exits with 2."""


class BadShard(DataselectError):
    """One shard is truncated or unreadable. The others can still be processed."""


class PendingShard(DataselectError):
    """One shard is still being written. It is taken on a later run."""


class BadSample(DataselectError):
    """One sample cannot be used. The message is the reason that is listed beside it."""


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """`1 shard`, `1,243 shards`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
