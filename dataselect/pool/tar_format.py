"""Walking a tar's headers: ustar, GNU and PAX.

`tarfile` is ten times slower, and takes a file that was cut off between two members for a whole one.
"""

import zlib
from collections.abc import Callable, Iterator

from dataselect.pool.remote import Unreadable

ReadAt = Callable[[int, int], bytes]
"""Gives `size` bytes from `offset`, or fewer at the end. Offsets only grow during a walk."""

BLOCK = 512
END = bytes(BLOCK)
MAX_EXTENSION_BYTES = 1 << 20
RECORD = 20 * BLOCK  # writers fill up their last record with zeros
TRUNCATED = "it is truncated"
ZEROED = "it is truncated, with zeros for a tail"

FILE_TYPES = b"0\x007"
HARD_LINK, SYMBOLIC_LINK, SPARSE = b"12S"
PAX, LONG_NAME, LONG_LINK = b"xLK"
WITHOUT_DATA = b"123456"


def walk(read_at: ReadAt) -> Iterator[tuple[bytes, int, int, bytes | None]]:
    """Each file's name, offset and size, and for a link its target (a symbolic link's is empty)."""
    offset, kind = 0, 0
    extended: dict[bytes, bytes] = {}
    while (header := read_at(offset, BLOCK)) != END:
        size, kind = _checked_size(header, offset), header[156]
        offset += BLOCK
        if kind in (PAX, LONG_NAME, LONG_LINK):
            extended.update(_extension(kind, read_at, offset, size))
        else:
            name = extended.get(b"path") or _name(header)
            size = (
                0 if kind in WITHOUT_DATA else _number(extended[b"size"], 10) if b"size" in extended else size
            )
            if kind in FILE_TYPES:
                yield name, offset, size, None
            elif kind == HARD_LINK:
                yield name, offset, 0, extended.get(b"linkpath") or _text(header[157:257])
            elif kind in (SYMBOLIC_LINK, SPARSE):
                yield name, offset, 0, b""
            extended = {}
        offset += size + -size % BLOCK
    if kind in (PAX, LONG_NAME, LONG_LINK):
        raise Unreadable(ZEROED)
    _check_end(read_at, offset + BLOCK)


def _text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    has_prefix = header[345] and header[257:263] == b"ustar\0"
    return _text(header[345:500]) + b"/" + name if has_prefix else name


def _number(field: bytes, base: int = 8) -> int:
    digits = field.strip(b" \0") or b"0"
    try:
        return int(digits, base) if digits.isdigit() else int.from_bytes(_binary(field))
    except ValueError:
        raise Unreadable("it is not a tar file, or a header in it is damaged") from None


def _binary(field: bytes) -> bytes:
    """GNU's form for sizes from 8 GiB."""
    if field[0] != 0x80:
        raise ValueError
    return field[1:]


def _checked_size(header: bytes, offset: int) -> int:
    if len(header) < BLOCK:
        raise Unreadable(TRUNCATED if offset or header else "it is empty")
    # The low half of Adler-32 is 1 + the sum of the bytes, modulo 65,521.
    stated = header[148:156]
    total = (zlib.adler32(header) & 0xFFFF) - (zlib.adler32(stated) & 0xFFFF) + 8 * ord(" ")
    if (total - _number(stated)) % 65521:
        raise Unreadable(f"the header at byte {offset:,} is damaged")
    return _number(header[124:136])


def _extension(kind: int, read_at: ReadAt, offset: int, size: int) -> dict[bytes, bytes]:
    """What a PAX or GNU header says about the member after it."""
    if size > MAX_EXTENSION_BYTES:
        raise Unreadable(f"the header at byte {offset:,} claims {size:,} bytes")
    data = read_at(offset, size)
    if len(data) < size:
        raise Unreadable(TRUNCATED)
    if kind != PAX:
        return {b"path" if kind == LONG_NAME else b"linkpath": _text(data)}
    # Most say only when the file was written.
    return _pax_records(data) if b"path=" in data or b"size=" in data else {}


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    """Each is `LENGTH key=value\\n`."""
    records = {}
    start = 0
    while (space := data.find(b" ", start)) > 0:
        end = start + _number(data[start:space], 10)
        if end <= space:
            raise Unreadable("a PAX header in it is damaged")
        key, _, value = data[space + 1 : end - 1].partition(b"=")
        records[key] = value
        start = end
    return records


def _check_end(read_at: ReadAt, offset: int) -> None:
    """Two empty blocks end a tar. Far more are a download that reserved its space and then stopped."""
    rest = read_at(offset, 2 * RECORD)
    if len(rest) < BLOCK:
        raise Unreadable(TRUNCATED)
    if rest.count(0) < len(rest):
        raise Unreadable("it goes on after its end marker, so it has a hole or is several tars in one")
    fills_its_record = (offset + len(rest)) % RECORD == 0 and len(rest) < BLOCK + RECORD
    if len(rest) > BLOCK and not fills_its_record:
        raise Unreadable(ZEROED)
