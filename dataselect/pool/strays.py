"""Telling shards from what lies among them: manifests, metadata tables, a README's pictures."""

import re
from collections import defaultdict
from typing import Literal

from dataselect.pool import folders, storage
from dataselect.pool.model import Shard
from dataselect.pool.remote import Unreadable
from dataselect.pool.urls import child

File = tuple[str, str]  # folder and name
Content = Literal["images", "table", "manifest", "unknown"]

MAX_STRAY_IMAGES = 20
SMALL_TABLE_BYTES = 1 << 20
NUMBERING = re.compile(r"[0-9a-f-]{8,}|\d+")


def without_stray_images(files: list[File], survey: storage.Survey) -> tuple[list[File], list[File]]:
    """One SOURCE's files to keep and to ignore: a few pictures beside far larger shards are no samples."""
    images = [file for file in files if folders.is_image(file[1])]
    if not 0 < len(images) <= MAX_STRAY_IMAGES:
        return files, []
    sizes = {file: info.size if (info := survey.describe_in(*file)) else 0 for file in files}
    archives = [file for file in files if not folders.is_image(file[1])]
    if sum(map(sizes.__getitem__, archives)) <= 10 * sum(map(sizes.__getitem__, images)):
        return files, []
    largest = max(archives, key=sizes.__getitem__)
    is_small_table = sizes[largest] < SMALL_TABLE_BYTES and largest[1].lower().endswith((".parquet", ".pq"))
    describes_them = is_small_table and _content(child(*largest)) != "images"
    return (files, []) if describes_them else (archives, images)


def without_stray_tables(shards: list[Shard]) -> tuple[list[Shard], list[Shard]]:
    """The shards to keep and to ignore: a table without images is a shard only in a pool without images."""
    contents = _contents([shard for shard in shards if shard.kind == "parquet"])
    has_images = "images" in contents.values() or any(shard.kind != "parquet" for shard in shards)
    unwanted = ("manifest", "table") if has_images else ("manifest",)
    strays = [shard for shard in shards if contents.get(shard.name) in unwanted]
    return [shard for shard in shards if contents.get(shard.name) not in unwanted], strays


def _contents(shards: list[Shard]) -> dict[str, Content]:
    """Of a numbered series only the first and the last are opened, as long as those two agree."""
    series = defaultdict(list)
    for shard in sorted(shards, key=lambda shard: shard.name):
        series[NUMBERING.sub("0", shard.name)].append(shard)
    contents: dict[str, Content] = {}
    for members in series.values():
        ends = {_content(shard.url) for shard in {members[0], members[-1]}}
        shared = ends.pop() if len(ends) == 1 else None
        contents.update({shard.name: shared or _content(shard.url) for shard in members})
    return contents


def _content(url: str) -> Content:
    from dataselect.pool import parquet  # pyarrow is slow to import, and a pool of tars does without

    try:
        with parquet.open_parquet(url) as file:
            schema = file.schema_arrow
    except Unreadable:
        return "unknown"  # it fails as a bad shard, once the others are done
    if parquet.image_column(schema):
        return "images"
    return "manifest" if parquet.is_manifest(schema) else "table"
