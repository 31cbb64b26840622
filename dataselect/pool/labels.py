"""Turning whichever field holds the labels into `label` and `label_name`."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from dataselect.errors import DataselectError
from dataselect.pool import columns

UNLABELLED = -1
MAX_NAMED_LABEL = 5_000_000


def as_labels(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """Null where a label is blank or -1."""
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    column = columns.convert(column, kind)
    if columns.is_text(kind):
        column = columns.composed(columns.blank_to_null(column))
    return pc.if_else(pc.equal(column, pa.scalar(UNLABELLED).cast(kind)), None, column)


def are_whole(column: pa.Array) -> bool:
    return pc.all(pc.or_(pc.equal(pc.floor(column), column), pc.is_nan(column))).as_py() is not False


def merged_names(lists: Sequence[tuple[str, ...]]) -> tuple[str, ...]:
    """Shards may number their classes differently. The first one's numbers hold, and new names follow."""
    distinct = list(dict.fromkeys(lists))
    known = set(distinct[0])
    later = dict.fromkeys(name for names in distinct[1:] for name in names if name not in known)
    return (*distinct[0], *later)


def renumbered(labels: pa.Array, own: tuple[str, ...], merged: tuple[str, ...]) -> pa.Array:
    if own == merged[: len(own)]:
        return labels
    places = {name: place for place, name in reversed(list(enumerate(merged)))}
    numbers = pa.array([places[name] for name in own], pa.int64())
    return numbers.take(pc.index_in(labels, pa.array(range(len(own)), pa.int64())))


def remarks(classes: Collection[int | str]) -> Iterator[str]:
    spellings: dict[str, str] = {}
    for label in sorted(label for label in classes if isinstance(label, str)):
        if (other := spellings.setdefault(label.casefold().strip(" ."), label)) != label:
            yield f"The labels {other!r} and {label!r} are taken as two classes."
            return


class Namer:
    """Names labels, from a file of the user's or from the shards' own lists."""

    def __init__(self, names: Mapping[str, str], file: str | None) -> None:
        self._by_label, self._file = names, file
        self._labels = pa.array(list(names), pa.string())
        self._names = pa.array(list(names.values()), pa.string())

    def __call__(self, labels: pa.Array) -> pa.Array:
        """A label that is text names itself, unless the file has a name for it."""
        text = labels.cast(pa.string())
        unpadded = pc.replace_substring_regex(text, r"^0+(\d+)$", r"\1") if self._file else text
        names = self._names.take(pc.index_in(unpadded, self._labels))
        if self._file and not columns.is_text(labels.type) and names.null_count > labels.null_count:
            unnamed = labels.filter(pc.is_null(names)).drop_null()[0]
            raise DataselectError(
                f"{self._file} has no name for label {unnamed}: its lines count from 0, "
                "so add the name or start each line with its label's number."
            )
        return pc.coalesce(names, text)

    def example(self) -> str | None:
        """A title above a plain list shifts every name, and only the user can tell."""
        label, name = next(iter(self._by_label.items()), (None, None))
        return self._file and f"Class names come from {self._file}: label {label} is {name!r}."

    def in_order(self) -> tuple[str, ...] | None:
        """The names of the labels 0, 1, …; a gap is named by its number."""
        last = max((int(label) for label in self._by_label if label.isdecimal()), default=-1)
        if not 0 <= last <= MAX_NAMED_LABEL:
            return None
        return tuple(self._by_label.get(str(label), str(label)) for label in range(last + 1))
