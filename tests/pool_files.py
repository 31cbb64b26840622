"""Small pools, written the way that users' tools write them."""

import io
import json
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from dataselect.pool import index, reading, sources
from dataselect.pool.catalog import Annotations, write_catalog


def encoded(image, format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def picture(seed=0, width=16, height=12, format="JPEG"):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    return encoded(Image.fromarray(pixels), format)


def tar_bytes(members, format=tarfile.PAX_FORMAT, mode="w"):
    """`members` maps names to bytes, or lists such pairs. A TarInfo stands for a member without data."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode, format=format) as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = data if isinstance(data, tarfile.TarInfo) else tarfile.TarInfo()
            info.name, info.mtime = name, 1.5  # a fraction gives each member a PAX header, as webdataset does
            if isinstance(data, bytes):
                info.size = len(data)
            tar.addfile(info, io.BytesIO(data) if isinstance(data, bytes) else None)
    return buffer.getvalue()


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return path


def numbered(count, **fields):
    """Members of `count` samples. Each field is a function of the sample's number."""
    members = {}
    for number in range(count):
        members[f"{number:06}.jpg"] = picture(number)
        for field, value in fields.items():
            content = value(number)
            members[f"{number:06}.{field}"] = (json.dumps if field == "json" else str)(content).encode()
    return members


def put_tar(path, members=None, **options):
    return put(path, tar_bytes(numbered(2) if members is None else members, **options))


def put_parquet(path, columns, names=None, **options):
    features = {
        column: {"names": classes, "_type": "ClassLabel"} for column, classes in (names or {}).items()
    }
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if names else None
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns, metadata=metadata), path, **options)
    return path


def hub_images(count):
    return [{"bytes": picture(number), "path": f"photo{number}.jpg"} for number in range(count)]


def scan(*paths, **options):
    return sources.scan([str(path) for path in paths], **options)


def names(*paths, **options):
    return [shard.name for shard in scan(*paths, **options).shards]


def only_shard(path):
    (shard,) = scan(path).shards
    return shard


def samples(path, keys=None):
    return [sample for shard in scan(path).shards for sample in reading.read(shard, keys)]


def catalog(source, metadata=(), **annotations):
    """The catalog's columns and its summary."""
    with tempfile.TemporaryDirectory() as folder:
        indexes = [(shard, Path(folder, str(place))) for place, shard in enumerate(scan(source).shards)]
        for shard, path in indexes:
            index.write_index(index.index_shard(shard), path)
        chosen = {name: str(value) for name, value in annotations.items()}
        path = Path(folder, "catalog")
        summary = write_catalog(indexes, Annotations(metadata=tuple(map(str, metadata)), **chosen), path)
        return pq.ParquetFile(path).read().to_pydict(), summary
