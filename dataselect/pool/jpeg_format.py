"""Telling the JPEGs that need nothing but decoding, far faster than Pillow opens one."""

BASELINE, SCAN = 0xC0, 0xDA
# Tables, restart intervals, comments, and the notes of applications other than EXIF and Adobe's colours.
HARMLESS = frozenset([0xC4, 0xDB, 0xDD, 0xFE, 0xE0, *range(0xE2, 0xEE)])
COMPONENTS = (b"\1", b"\1\2\3")  # grey, or YCbCr


def plain_size(data: bytes) -> tuple[int, int] | None:
    """Width and height, if it is a whole baseline JPEG in grey or YCbCr that has no orientation."""
    if not (data.startswith(b"\xff\xd8") and data.endswith(b"\xff\xd9")):
        return None
    at, frame = 2, b""
    while at + 4 < len(data) and data[at] == 0xFF:
        marker, end = data[at + 1], at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker == SCAN and frame[:1] == b"\x08" and frame[6::3] in COMPONENTS:
            width, height = frame[3] << 8 | frame[4], frame[1] << 8 | frame[2]
            return (width, height) if width and height else None
        if marker == BASELINE:
            frame = data[at + 4 : end]
        elif marker not in HARMLESS:
            return None
        at = end
    return None
