"""From one SOURCE to the files it names: braces, wildcards and the folders below."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import islice

from dataselect.errors import UsageError
from dataselect.pool.storage import Survey
from dataselect.pool.urls import absolute, child, is_remote, redact, split_anchor, split_name, split_query

WORK_MARKER = "dataselect-work.json"
MAX_BRACE_MEMBERS = 2_000_000
WILDCARD = re.compile(r"[*?]|\[.+\]")
SEPARATOR = re.compile(r"::(?![0-9a-fA-F:]*\])")  # not inside an IPv6 address


@dataclass
class Matches:
    base: str  # the folder that SOURCE fixes, whatever is in it today
    files: list[tuple[str, str]] = field(default_factory=list)  # folder and name
    missing: list[str] = field(default_factory=list)  # members of braces, or plain names, that are not there
    is_one_file: bool = False


def split_source(source: str) -> list[str]:
    """The absolute paths and URLs in `a.tar::b.tar`."""
    if source.startswith("pipe:"):
        raise UsageError("A pipe: SOURCE would run a command: give the path or URL that it reads instead.")
    pieces = [source] if os.path.lexists(source) else SEPARATOR.split(source)
    if not all(pieces):
        raise UsageError("A SOURCE is empty: give a path, a pattern or a URL.")
    return [absolute(piece) for piece in pieces]


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found")


def match(source: str, survey: Survey) -> Matches:
    """`source` is absolute. A name that exists as it is written is never a pattern."""
    base, pattern = _fixed_prefix(source, survey)
    if not pattern:
        return _match_plain(base, survey)
    matches = Matches(base)
    members = _expand_braces(pattern, source)
    survey.prefetch(child(base, member) for member in members if not WILDCARD.search(member))
    for member in members:
        count = len(matches.files)
        matches.files.extend(_glob(base, member.split("/"), survey))
        if len(matches.files) == count:
            matches.missing.append(child(base, member))
    return matches


def _match_plain(url: str, survey: Survey) -> Matches:
    info = survey.describe(url)
    if info is not None and info.is_folder:
        return Matches(url, list(walk(url, survey)))
    folder, name = split_name(url)
    return Matches(folder, missing=[url]) if info is None else Matches(folder, [(folder, name)], [], True)


def _fixed_prefix(source: str, survey: Survey) -> tuple[str, str]:
    path, query = split_query(source)
    base, below = split_anchor(path)
    names = [name for name in below.split("/") if name]
    for depth, name in enumerate(names):
        if ("{" in name or WILDCARD.search(name)) and name not in survey.neighbours(base + query):
            return base + query, "/".join(names[depth:])
        base = child(base, name)
    return base + query, ""


def _expand_braces(pattern: str, source: str) -> list[str]:
    from braceexpand import braceexpand

    try:
        members = list(islice(braceexpand(pattern, escape=False), MAX_BRACE_MEMBERS + 1))
    except ValueError:
        raise UsageError(f"The braces in {redact(source)} do not pair up: write {{000..123}}.") from None
    if len(members) > MAX_BRACE_MEMBERS:
        raise UsageError(f"{redact(source)} names over {MAX_BRACE_MEMBERS:,} files: check its range.")
    return members


def _glob(folder: str, steps: list[str], survey: Survey) -> Iterator[tuple[str, str]]:
    step, rest = steps[0], steps[1:]
    if step == "**":
        for below in _folders(folder, survey):
            yield from _glob(below, rest, survey) if rest else _files(below, survey)
        return
    for name, is_folder in _step(folder, step, bool(rest), survey):
        if is_folder and rest:
            yield from _glob(child(folder, name), rest, survey)
        elif is_folder:
            yield from walk(child(folder, name), survey)
        elif not rest:
            yield folder, name


def _step(folder: str, step: str, has_more: bool, survey: Survey) -> list[tuple[str, bool]]:
    """The names in `folder` that one step of a pattern matches, and whether each is a folder."""
    known = survey.neighbours(folder)
    if step in known:
        return [(step, known[step])]
    if WILDCARD.search(step):
        found = [item for item in survey.names(folder).items() if fnmatchcase(item[0], step)]
        return [
            (name, is_folder)
            for name, is_folder in sorted(found)
            if not is_hidden(name) and not (is_folder and WORK_MARKER in survey.names(child(folder, name)))
        ]
    if has_more:
        return [(step, True)]
    info = survey.describe_in(folder, step)
    return [] if info is None else [(step, info.is_folder)]


def walk(top: str, survey: Survey) -> Iterator[tuple[str, str]]:
    for folder in _folders(top, survey):
        yield from _files(folder, survey)


def _files(folder: str, survey: Survey) -> list[tuple[str, str]]:
    names = survey.names(folder)
    return [(folder, name) for name, is_folder in names.items() if not is_folder and not is_hidden(name)]


def _folders(folder: str, survey: Survey, above: tuple[str, ...] = ()) -> Iterator[str]:
    """`folder` and all below it, but for hidden folders, work directories and links that lead back up."""
    real = (folder if is_remote(folder) else os.path.realpath(folder)).rstrip("/") + "/"
    if any(ancestor.startswith(real) for ancestor in above) or WORK_MARKER in survey.names(folder):
        return
    yield folder
    for name in sorted(name for name, is_folder in survey.names(folder).items() if is_folder):
        if not is_hidden(name):
            yield from _folders(child(folder, name), survey, (*above, real))
