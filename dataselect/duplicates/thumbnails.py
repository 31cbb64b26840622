"""All that is kept of an image to find its copies."""

from dataclasses import dataclass

import numpy as np

from dataselect.arrays import Allocate
from dataselect.pool.images import thumbnail

FINE, COARSE = 48, 12  # sides, in pixels


@dataclass(frozen=True)
class Thumbnails:
    """The coarse ones turn most pairs down, so the fine ones may lie on disk."""

    fine: np.ndarray  # uint8 [images, FINE, FINE]: brightness
    coarse: np.ndarray  # uint8 [images, 3, COARSE, COARSE]: brightness and two colour differences
    sizes: np.ndarray  # int64 [images, 3]: width, height and bytes

    def __len__(self) -> int:
        return len(self.sizes)

    @classmethod
    def empty(cls, count: int, allocate: Allocate = np.zeros) -> "Thumbnails":
        fine, coarse = (allocate((count, *shape), np.uint8) for shape in ((FINE, FINE), (3, COARSE, COARSE)))
        return cls(fine, coarse, allocate((count, 3), np.int64))

    def put(self, rows: int | np.ndarray, columns: dict[str, np.ndarray]) -> None:
        """`columns` as `shrink` gives them, for one row or several."""
        for name, array in vars(self).items():
            array[rows] = columns[name].reshape(*np.shape(rows), *array.shape[1:])


def shrink(data: bytes) -> dict[str, np.ndarray]:
    """An image file's flat values for each field of `Thumbnails`."""
    square, size = thumbnail(data, FINE)
    planes = square.convert("YCbCr")
    return {
        "fine": np.asarray(planes)[..., 0].ravel(),
        "coarse": np.asarray(planes.reduce(FINE // COARSE)).transpose(2, 0, 1).ravel(),
        "sizes": np.array([*size, len(data)], np.int64),
    }
