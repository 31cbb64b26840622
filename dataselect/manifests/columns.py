"""Between NumPy and Arrow without pandas.

`pa.array`, `pa.scalar`, `to_numpy` and any compute call given a Python value import pandas where it is
installed. That takes longer than a whole cut of a finished ranking.
"""

import numpy as np
import pyarrow as pa

type Column = pa.Array | pa.ChunkedArray


def from_numpy(values: np.ndarray) -> pa.Array:
    """A vector of integers or floats as an Arrow array."""
    buffer = pa.py_buffer(np.ascontiguousarray(values))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def to_numpy(column: Column) -> np.ndarray:
    """A column of numbers or booleans without nulls as a read-only vector."""
    if pa.types.is_boolean(column.type):
        return to_numpy(column.cast(pa.uint8())).view(bool)
    if isinstance(column, pa.ChunkedArray):
        column = pa.concat_arrays([pa.nulls(0, column.type), *column.chunks])
    return column.to_tensor().to_numpy()


def text_scalar(text: str) -> pa.Scalar:
    data = text.encode()
    offsets = pa.py_buffer(np.array([0, len(data)], np.int64))
    return pa.Array.from_buffers(pa.large_string(), 1, [None, offsets, pa.py_buffer(data)])[0]


def widened(table: pa.Table) -> pa.Table:
    """With 64-bit offsets in text columns: `take` joins their chunks, and a pool's captions pass 2 GB."""
    fields = [field.with_type(pa.large_string()) if is_text(field.type) else field for field in table.schema]
    return table.cast(pa.schema(fields))


def distinct_texts(column: pa.ChunkedArray) -> tuple[list[str | None], np.ndarray]:
    """The few texts that a column repeats, and each row's place among them."""
    coded = column.cast(pa.large_string()).combine_chunks().dictionary_encode(null_encoding="encode")
    return coded.dictionary.to_pylist(), to_numpy(coded.indices)


def is_text(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        return is_text(kind.value_type)
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)
