"""Reading and writing manifests. A path's ending picks the format."""

import json
import os
import sys
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from dataselect.errors import DataselectError, UsageError
from dataselect.manifests.columns import is_text
from dataselect.manifests.model import COLUMNS, Manifest, ShardMark
from dataselect.manifests.places import ending, explained, fetched, local_path, publishing
from dataselect.pool.model import Shard
from dataselect.pool.urls import redact
from dataselect.progress import Progress, Silent

VERSION = 1
GROUP_ROWS = 1 << 19
METADATA_KEY = b"dataselect"
ENDINGS = (".parquet", ".csv", ".tsv", ".jsonl", ".npy")
SHARD_SIZE = 10_000
NUMBERS = {
    "rank": pa.int64(),
    "gain": pa.float64(),
    "mimic_score": pa.float64(),
    "keep_probability": pa.float64(),
}


@dataclass(frozen=True)
class Export:
    """What `-o DIR/` needs beyond the manifest."""

    shard_size: int = SHARD_SIZE  # samples per shard, at most
    seed: int = 0
    shards: tuple[Shard, ...] = ()  # the pool's; found under the manifest's root if not given
    catalog: Path | None = None  # supplies labels and captions, wherever they came from
    progress: Progress = field(default_factory=Silent)

    def __post_init__(self) -> None:
        if self.shard_size < 1:
            raise UsageError(f"--shard-size is a number of samples: give 1 or more, not {self.shard_size}.")


def is_export(path: str) -> bool:
    return path.endswith(("/", os.sep))


def check_output(path: str, root: str | None = None) -> None:
    """Fail before any long work if the result could not be written. `root` is the pool's."""
    if path == "-":
        return
    if not is_export(path) and ending(path) not in ENDINGS:
        raise UsageError(
            f"-o {redact(path)} names no format: end it in {', '.join(ENDINGS)}, or in / for shards."
        )
    with explained("write", path):
        if local := local_path(path):
            check_writable(local, path)
        if is_export(path):
            from dataselect.manifests.staging import check_folder

            check_folder(path, root)


def check_columns(path: str, columns: Collection[str]) -> None:
    """Fail before any long work if a pool with these columns cannot fill the format."""
    if not is_export(path) and ending(path) == ".npy" and "uid" not in columns:
        raise DataselectError(
            "A .npy manifest lists uids, and this pool has none: "
            "join them with --metadata, or write a .parquet manifest."
        )


def check_writable(local: Path, path: str) -> None:
    if local.exists() and local.is_dir() != is_export(path):
        kind = "folder" if local.is_dir() else "file"
        raise DataselectError(f"Cannot write {path}, because it is a {kind}: give -o another name.")
    parent = next(folder for folder in local.resolve().parents if folder.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
        raise DataselectError(
            f"Cannot write {path}, as {parent} is no writable folder: give -o another place."
        )


def write_manifest(manifest: Manifest, path: str, export: Export | None = None) -> str:
    """Replace `path` in one step. Returns the line to print: its absolute name, or the shards' pattern."""
    check_output(path, manifest.root)
    if len(manifest) == 0:
        raise DataselectError(f"No sample is left, so {redact(path)} was not written: loosen the selection.")
    if path == "-":
        _write(manifest, ".tsv", sys.stdout.buffer)
        sys.stdout.buffer.flush()
        return path
    if is_export(path):
        from dataselect.manifests.export import export_shards

        with explained("write", path):
            return export_shards(manifest, path, export or Export())
    with explained("write", path), publishing(path) as temporary, temporary.open("wb") as file:
        _write(manifest, ending(path), file)
    return str(local_path(path) or redact(path))


def _write(manifest: Manifest, kind: str, file: BinaryIO) -> None:
    if kind == ".parquet":
        return _write_parquet(manifest, file)
    from dataselect.manifests import text, uids  # these import pyarrow.compute, which a cut can do without

    if kind == ".npy":
        uids.write_uids(manifest.table, file)
    elif kind == ".jsonl":
        text.write_json_lines(manifest.table, file)
    else:
        text.write_delimited(manifest.table, file, "," if kind == ".csv" else "\t")


def _write_parquet(manifest: Manifest, file: BinaryIO) -> None:
    about = {
        "version": VERSION,
        "root": manifest.root,
        "sources": manifest.sources,
        "recipe": dict(manifest.recipe),
        "shards": {unit: vars(mark) for unit, mark in manifest.shards.items()},
    }
    # Arrow's own copy of the schema would hold the marks of every shard a second time.
    schema = manifest.table.schema
    flushes = []
    with (
        ThreadPoolExecutor(1) as disk,
        pq.ParquetWriter(
            file,
            schema,
            store_schema=False,
            use_dictionary=["shard", "label"],
            write_statistics=[name for name in schema.names if name in NUMBERS],
            compression={
                name: "none" if name == "uid" else "snappy" for name in schema.names
            },  # hashes stay large
        ) as writer,
    ):
        for start in range(0, len(manifest), GROUP_ROWS):
            if start:  # the disk takes each row group while the next is encoded
                flushes.append(disk.submit(os.fsync, file.fileno()))
            writer.write_table(manifest.table.slice(start, GROUP_ROWS))
        writer.add_key_value_metadata({METADATA_KEY: json.dumps(about, default=str)})
    for flush in flushes:
        flush.result()  # a later fsync would not report the error again


def piped_path(path: str) -> str:
    """`path`, or for `-` the one line that the command before this one prints when it has succeeded."""
    if path != "-":
        return path
    line = os.fsdecode(sys.stdin.buffer.readline(65_536)).rstrip("\r\n")
    if not line:
        raise DataselectError("No manifest's path arrived on stdin: see why the command before this failed.")
    if line.startswith(("shard\tkey", "{")):
        raise UsageError("`-` reads a manifest's path: leave -o - and --json out of the command before this.")
    return line


def read_manifest(path: str) -> Manifest:
    path = piped_path(path)
    name = redact(path)
    if ending(path) not in ENDINGS:
        raise UsageError(f"{name} is not a manifest: give a file that ends in {', '.join(ENDINGS)}.")
    with explained("read", path), fetched(path) as local:
        try:
            manifest = _read(local, ending(path), name)
        except (ValueError, KeyError, TypeError, EOFError) as error:
            raise DataselectError(f"{name} is not a readable manifest ({error}): make it again.") from None
    return _checked(manifest, name)


def _read(local: Path, kind: str, name: str) -> Manifest:
    if kind == ".parquet":
        return _read_parquet(local, name)
    from dataselect.manifests import text, uids
    from dataselect.pool.tables import read_table

    if kind == ".npy":
        return Manifest(uids.read_uids(local))
    table = _known_columns(read_table(local))
    return Manifest(table if kind == ".jsonl" else text.from_cells(table))


def _known_columns(table: pa.Table) -> pa.Table:
    found = {title.lower(): title for title in table.column_names}
    titles = [title for title in COLUMNS if title in found]
    return pa.Table.from_arrays(
        [table[found[title]] for title in titles], titles, metadata=table.schema.metadata
    )


def _read_parquet(local: Path, name: str) -> Manifest:
    with pq.ParquetFile(local) as file:
        about = json.loads((file.metadata.metadata or {}).get(METADATA_KEY, "null"))
        if about is not None and about["version"] > VERSION:
            raise DataselectError(
                f"{name} is a manifest of format {about['version']}, and this release reads up to "
                f"{VERSION}: upgrade dataselect."
            )
        table = file.read([column for column in file.schema_arrow.names if column.lower() in COLUMNS])
    table = _known_columns(table.replace_schema_metadata())
    if about is None:
        return Manifest(table)
    marks = {unit: ShardMark(**mark) for unit, mark in about["shards"].items()}
    return Manifest(table, about["root"], tuple(about["sources"]), about["recipe"], marks)


def _checked(manifest: Manifest, name: str) -> Manifest:
    titles = manifest.table.column_names
    columns = [_typed(manifest.table[title], title, name) for title in titles]
    manifest = replace(manifest, table=pa.Table.from_arrays(columns, titles))
    if len(manifest) == 0:
        raise DataselectError(f"{name} lists no sample: give a manifest with at least one row.")
    if not manifest.has_keys and "uid" not in titles:
        raise DataselectError(
            f"{name} has neither the columns shard and key nor uid: add them to its header."
        )
    return manifest


def _typed(column: pa.ChunkedArray, title: str, name: str) -> pa.ChunkedArray:
    kind = pa.int64() if title == "label" else NUMBERS.get(title, pa.string())
    if (title not in NUMBERS and is_text(column.type)) or (kind, column.type) == (pa.float64(), pa.float32()):
        return column
    try:
        return column.cast(kind)
    except pa.ArrowException as error:
        way_out = "write plain numbers, such as 1234, or delete it" if title in NUMBERS else "mend it"
        raise DataselectError(f"The {title} column of {name} is unreadable ({error}): {way_out}.") from None
