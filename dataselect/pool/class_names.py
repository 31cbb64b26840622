"""Files that name classes: one name a line, numbered lines, a table of two columns, or JSON."""

import csv
import json
import re
import unicodedata
from collections import Counter
from typing import Any

from dataselect.pool import storage, tables
from dataselect.pool.remote import Unreadable, reading
from dataselect.pool.urls import absolute, ending, redact

MAX_BYTES = 64 << 20
HEADING = re.compile(r"(class|label|category)?[ _]?(names?|ids?)?|classes|labels|categories|index", re.I)
# `0 cat`, `0: cat`, `0,cat` or `n02123045 tabby`
NUMBERED = re.compile(r'"?(\d+|n\d{8})(?:\.0)?"?(?: *([,;:|\t])\s*|[.)]?\s+)(\S.*)')
WAY_OUT = "give one name a line, or `NUMBER name` on each line, in UTF-8"


def read_class_names(path: str) -> dict[str, str]:
    """Each label, as text, and its name. Lines without numbers count from 0."""
    url = absolute(path)
    with tables.explained(url, WAY_OUT):
        data = storage.read_bytes(url, MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise Unreadable(f"it is over {MAX_BYTES >> 20} MiB")
        text, kind = tables.text_of(data), ending(redact(url))
        pairs = _from_json(text) if kind == "json" else _from_lines(text, kind in ("csv", "tsv"))
        return _checked(pairs)


def _checked(pairs: list[tuple[str, str]]) -> dict[str, str]:
    if not pairs:
        raise Unreadable("it is empty")
    labels = [str(int(label)) if label.isdecimal() else label for label, _ in pairs]
    label, count = Counter(labels).most_common(1)[0]
    if count > 1:
        raise Unreadable(f"it names label {label} twice")
    names = (" ".join(unicodedata.normalize("NFC", name).split()) for _, name in pairs)
    return dict(zip(labels, names, strict=True))


def _from_json(text: str) -> list[tuple[str, str]]:
    with reading():
        content = json.loads(text)
    if not isinstance(content, list | dict):
        raise Unreadable("it is neither a list nor an object")
    items = content.items() if isinstance(content, dict) else enumerate(content)
    return [
        (str(name), str(key)) if isinstance(name, int) else (str(key), _last(name)) for key, name in items
    ]


def _last(name: Any) -> str:
    """ImageNet's index gives `["n01440764", "tench"]`."""
    return str(name[-1] if isinstance(name, list) and name else name)


def _from_lines(text: str, is_table: bool) -> list[tuple[str, str]]:
    lines = [line.strip().rstrip(",;\t ") for line in text.splitlines()]
    lines = [line for line in lines if line and not line.startswith(("# ", "```"))]
    if lines and _is_heading(lines[0]):
        lines = lines[1:]
    numbered = [NUMBERED.fullmatch(line) for line in lines]
    first = next((place for place, found in enumerate(numbered) if found), len(lines))
    # Up to three lines of title and header may stand above numbered ones.
    if first <= 3 and len(lines) - first > first and all(numbered[first:]):
        return [
            (found[1], _cell(found[3], found[2] if is_table else None)) for found in numbered[first:] if found
        ]
    if 2 * sum(map(bool, numbered)) > len(lines):
        odd = next(line for line, found in zip(lines, numbered, strict=True) if not found)
        raise Unreadable(f"most lines have a number, but {odd[:40]!r} has none")
    for delimiter in "\t;," if is_table and lines else "":
        if all(len(_cells(line, delimiter)) > 1 for line in lines):
            return [_pair(_cells(line, delimiter)) for line in lines]
    return [(str(label), _cell(line, None)) for label, line in enumerate(lines)]


def _is_heading(line: str) -> bool:
    return all(HEADING.fullmatch(cell.strip(' ":')) for cell in re.split(r"[,;\t]", line))


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _cell(text: str, delimiter: str | None) -> str:
    """The first cell. Only the row's own delimiter ends it, since a name may hold any of the others."""
    if delimiter:
        return _cells(text, delimiter)[0]
    return _cells(text, ",")[0] if text[0] == text[-1] == '"' else text


def _pair(cells: list[str]) -> tuple[str, str]:
    """`cat,0`, or a label that is text and its name."""
    return (cells[1], cells[0]) if cells[1].isdecimal() else (cells[0], cells[1])
