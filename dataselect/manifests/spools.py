"""Writing tar shards whose samples arrive in another order than they are to have."""

import tarfile
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

import numpy as np

BUFFER = 32 << 20  # bytes held before the spools are appended to
BLOCK = tarfile.BLOCKSIZE
NAME, SIZE, CHECKSUM = slice(0, 100), slice(124, 135), slice(148, 154)  # a header's fields; numbers are octal


def tar_blocks(key: str, members: Mapping[str, bytes]) -> bytes:
    """One sample. No time, owner or old name is written, so equal selections give equal files."""
    blocks: list[bytes] = []
    for field, data in members.items():
        blocks += header(f"{key}.{field}", len(data)), data, bytes(-len(data) % BLOCK)
    return b"".join(blocks)


def header(name: str, size: int) -> bytes:
    """What `tarfile` writes. Asking it each time took half of an export, so a blank one is filled in."""
    if not name.isascii() or len(name) > NAME.stop or size >= 8**11:
        return _full_header(name, size)
    blank, checksum = _blank()
    block, text, digits = bytearray(blank), name.encode(), b"%011o" % size
    block[: len(text)], block[SIZE] = text, digits
    block[CHECKSUM] = b"%06o" % (checksum + sum(text) + sum(digits))
    return bytes(block)


@lru_cache
def _blank() -> tuple[bytes, int]:
    """A header without a name, and its checksum without the size."""
    blank = _full_header("", 0)
    return blank, int(blank[CHECKSUM], 8) - sum(blank[SIZE])


def _full_header(name: str, size: int) -> bytes:
    info = tarfile.TarInfo(name)
    info.size = size
    return info.tobuf()


class Spools:
    """Per new shard, a file of its samples' tar blocks in their order of arrival."""

    def __init__(self, folder: Path, samples: int, shard_size: int) -> None:
        self.lengths = np.zeros(samples, np.int64)  # by position in the shuffle
        self._offsets = np.zeros(samples, np.int64)
        self._folder, self._shard_size = folder, shard_size
        self._ends: dict[int, int] = defaultdict(int)
        self._waiting: dict[int, list[bytes]] = defaultdict(list)
        self._held = 0

    def add(self, position: int, blocks: bytes) -> None:
        number = position // self._shard_size
        self._offsets[position], self.lengths[position] = self._ends[number], len(blocks)
        self._ends[number] += len(blocks)
        self._waiting[number].append(blocks)
        self._held += len(blocks)
        if self._held > BUFFER:
            self.flush()

    def flush(self) -> None:
        """One file is open at a time, since there may be more shards than descriptors."""
        for number, samples in self._waiting.items():
            with self._path(number).open("ab", buffering=1 << 20) as spool:
                spool.writelines(samples)
        self._waiting.clear()
        self._held = 0

    def to_tar(self, number: int, path: Path) -> Path:
        span = slice(number * self._shard_size, (number + 1) * self._shard_size)
        with self._path(number).open("rb") as spool, path.open("wb", buffering=1 << 20) as tar:
            for offset, length in zip(self._offsets[span].tolist(), self.lengths[span].tolist(), strict=True):
                spool.seek(offset)
                tar.write(spool.read(length))
            tar.write(bytes(2 * BLOCK))  # the end marker
            tar.write(bytes(-tar.tell() % tarfile.RECORDSIZE))
        self._path(number).unlink()
        return path

    def _path(self, number: int) -> Path:
        return self._folder / f"{number}.spool"
