"""Which of the pool's classes each class of a test set is."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple


class Class(NamedTuple):
    label: int | str
    name: str | None = None  # None for a bare number

    def __str__(self) -> str:
        return str(self.label) if self.name is None else self.name


def match_classes(pool: Sequence[Class], test: Sequence[Class], renamed: bool = False) -> list[int]:
    """Each test class's place among the pool's, or −1.

    Where both have names, names decide, since two data sets may number their classes differently.
    `renamed` says that the pool's names are the user's own wording, which the test set need not share.
    """
    by_name, by_label = _lookup(pool, test, _spelling), _lookup(pool, test, _label)
    agree = all(named in (-1, labelled) for named, labelled in zip(by_name, by_label, strict=True))
    names_decide = _is_named(pool) and _is_named(test) and not (renamed and agree)
    same = _lookup(pool, test, lambda each: (_label(each), _spelling(each)))  # ImageNet has two cranes
    choices = zip(same, by_name, *([] if names_decide else [by_label]), strict=True)
    return [next((place for place in places if place >= 0), -1) for places in choices]


def _is_named(classes: Sequence[Class]) -> bool:
    return any(not str(each).isdecimal() for each in classes)


def _lookup(pool: Sequence[Class], test: Sequence[Class], key: Callable[[Class], Hashable]) -> list[int]:
    """A key that two of the pool's classes share matches neither, and nor does None."""
    places = defaultdict(list)
    for place, each in enumerate(pool):
        places[key(each)].append(place)
    places.pop(None, None)
    return [found[0] if len(found := places[key(each)]) == 1 else -1 for each in test]


def _label(each: Class) -> str:
    """A folder `007` is class 7."""
    text = str(each.label)
    return text.lstrip("0") or "0" if text.isdecimal() else text


def _spelling(each: Class) -> str | None:
    """`001.Black_footed_Albatross` is `black-footed albatross`."""
    if each.name is None or each.name.isdecimal():
        return None
    return re.sub(r"[\s_]+|(?<=\w)-(?=\w)", " ", re.sub(r"^\d+\.(?=\D)", "", each.name)).strip().casefold()
