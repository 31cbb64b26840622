"""Paths and URLs as text. A URL may carry credentials before its host and in its query."""

import os
import re

SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
# A password may hold a slash; `host:8000/a@2x.png` holds no password.
USER_INFO = re.compile(r"(?<=://)(?:[^/\s]*|[^/\s:\[]+:(?!\d+/)[^\s@]*)@")
QUERY = re.compile(r"""(https?://[^\s?]*|://[^\n?]*(?=\?[\w.%-]+=))\?[^\s'"]*""")


def redact(text: str) -> str:
    """`text` without the user, password and query of any URL in it."""
    return QUERY.sub(r"\1", USER_INFO.sub("", text)) if "://" in text else text


def is_remote(url: str) -> bool:
    return SCHEME.match(url) is not None


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def absolute(source: str) -> str:
    source = source.removeprefix("file://")
    return source if is_remote(source) else os.path.abspath(os.path.expanduser(source))


def split_query(url: str) -> tuple[str, str]:
    """Outside HTTP, `?` is a wildcard or part of a name."""
    path, mark, query = url.partition("?") if is_http(url) else (url, "", "")
    return path, mark + query


def split_anchor(url: str) -> tuple[str, str]:
    """The host or bucket (on this machine, `/`), and the path below it."""
    scheme = SCHEME.match(url)
    if not scheme:
        return "/", url.lstrip("/")
    host, _, path = url[scheme.end() :].lstrip("/").partition("/")
    return scheme.group() + host, path


def child(folder: str, name: str) -> str:
    path, query = split_query(folder)
    return folder if name == "." else f"{path.removesuffix('/')}/{name}{query}"


def split_name(url: str) -> tuple[str, str]:
    """The folder and the last name. The folder keeps the query, which may be what opens its files."""
    path, query = split_query(url)
    folder, _, name = path.rpartition("/")
    return (folder or "/") + query, name


def ending(name: str) -> str:
    _, dot, last = name.rpartition(".")
    return last.lower() if dot else ""


def printable(name: str) -> str:
    """A file's name as valid Unicode, whatever bytes the disk holds."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")
