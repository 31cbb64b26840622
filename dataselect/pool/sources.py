"""From SOURCE to shards."""

import posixpath
import re
import time
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from dataselect.errors import DataselectError, UsageError
from dataselect.pool import folders, patterns
from dataselect.pool.model import Pool, Shard
from dataselect.pool.remote import FileInfo, Unreadable
from dataselect.pool.storage import Survey
from dataselect.pool.strays import without_stray_images, without_stray_tables
from dataselect.pool.urls import absolute, child, ending, printable, redact, split_anchor, split_name

__all__ = ["MissingSource", "file_stamp", "locate", "match_files", "redact", "scan"]

ARCHIVE = re.compile(r"(.*)\.(tar|tar\.gz|tgz|parquet|pq)", re.IGNORECASE | re.DOTALL)
COMPANIONS = {"csv", "db", "html", "ini", "jsonl", "log", "md", "npy", "npz", "py", "tsv", "yaml", "idx"}
STATS = "_stats.json"  # img2dataset writes it once a shard is whole
FORMATS = "WebDataset tars, Parquet files or images"


class MissingSource(DataselectError):
    """A file that SOURCE names is not there, though others are."""


def scan(sources: Sequence[str], min_age: float = 0, allow_missing: bool = False) -> Pool:
    """Look at the pool. Files changed in the last `min_age` seconds are pending."""
    urls = list(dict.fromkeys(url for source in sources for url in patterns.split_source(source)))
    if not urls:
        raise UsageError(f"No SOURCE was given: name {FORMATS}.")
    survey = Survey()
    with _looking_at(urls[0]):
        survey.prefetch(url for url in urls if ARCHIVE.fullmatch(url) and not re.search(r"[*{\[]", url))
    matches = [_match(url, survey) for url in urls]
    root = _common_root([redact(found.base) for found in matches])
    collector = _Collector(root, survey, time.time() - min_age if min_age else None)
    with _looking_at(root):
        collector.add(matches)
    missing = [redact(url) for found in matches for url in found.missing] + collector.missing
    _check_found(urls, collector, missing, allow_missing)
    return Pool(
        root=root,
        sources=tuple(map(redact, urls)),
        shards=tuple(sorted(collector.shards, key=lambda shard: (shard.name, shard.part))),
        pending=tuple(sorted(collector.pending)),
        missing=tuple(missing),
        ignored=tuple(sorted(collector.ignored)),
    )


def locate(root: str, names: Iterable[str]) -> list[Shard]:
    """The shards that a manifest names, in that order. A folder gives all of its parts."""
    root, survey = absolute(root), Survey()
    collector = _Collector(redact(root).rstrip("/") or "/", survey, None, trust_stats=False)
    for name in dict.fromkeys(names):
        if name.startswith("/") or ".." in name.split("/"):
            raise DataselectError(f"The manifest's shard {name} lies outside the pool: make it again.")
        count = len(collector.shards)
        with _looking_at(root):
            collector.add_named(child(root, name))
        if len(collector.shards) == count:
            raise MissingSource(f"Shard {name} is not in {redact(root)}: say where the pool is now.")
    return collector.shards


def match_files(source: str) -> dict[str, str]:
    """The URL and version of each file that a path or pattern names, for tables and class names."""
    survey = Survey()
    versions = {}
    for url in patterns.split_source(source):
        with _looking_at(url):
            matches = patterns.match(url, survey)
            infos = {child(*file): survey.describe_in(*file) for file in sorted(matches.files)}
        if absent := matches.missing + [file for file, info in infos.items() if info is None]:
            raise DataselectError(f"{redact(absent[0])} is not there: check the path.")
        versions.update({file: info.version for file, info in infos.items() if info})
    if not versions:
        raise DataselectError(f"{redact(source)} holds no files: check the path.")
    return versions


def file_stamp(source: str) -> str:
    """Changes when any file that `source` names does."""
    return " ".join(f"{redact(url)}:{version}" for url, version in match_files(source).items())


@contextmanager
def _looking_at(url: str) -> Iterator[None]:
    try:
        yield
    except Unreadable as error:
        message = f"{redact(url)} cannot be read ({error}): check the path and your access to it."
        raise DataselectError(message) from None


def _match(url: str, survey: Survey) -> patterns.Matches:
    with _looking_at(url):
        matches = patterns.match(url, survey)
    usable = [file for file in matches.files if ARCHIVE.fullmatch(file[1]) or folders.is_image(file[1])]
    if not usable and not matches.missing and not _may_lie_among_shards(url, matches, survey):
        if matches.is_one_file:
            raise DataselectError(f"{redact(url)} is not a kind of file that can be read: give {FORMATS}.")
        matches.missing.append(url)
    matches.files = usable
    return matches


def _may_lie_among_shards(url: str, matches: patterns.Matches, survey: Survey) -> bool:
    """What a shell makes of `pool/*` names the README, the captions and the work directory too."""
    if matches.is_one_file:
        name = matches.files[0][1]
        return ending(name) in COMPANIONS.union(folders.SIDECAR_FIELDS) or name.isalpha()
    return patterns.WORK_MARKER in survey.neighbours(url)


def _common_root(bases: list[str]) -> str:
    anchors, paths = zip(*map(split_anchor, dict.fromkeys(bases)), strict=True)
    if len(set(anchors)) > 1:
        first, second = sorted(set(anchors))[:2]
        raise UsageError(f"One pool cannot span {first} and {second}: give SOURCEs from one store.")
    return child(anchors[0], posixpath.commonpath(paths) or ".")


def _check_found(urls: list[str], found: "_Collector", missing: list[str], allow_missing: bool) -> None:
    if not found.shards and not found.pending:
        raise DataselectError(f"{redact(urls[0])} matches no {FORMATS}: check the path.")
    if missing and not allow_missing:
        others = f" (nor do {len(missing) - 1:,} more names)" if len(missing) > 1 else ""
        raise MissingSource(
            f"{missing[0]} matches nothing{others}: check SOURCE, or go on without it with --allow-missing."
        )


@dataclass
class _Collector:
    """Turns matched files into shards."""

    root: str
    survey: Survey
    settled_before: float | None
    trust_stats: bool = True
    shards: list[Shard] = field(default_factory=list)
    pending: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    _has_stats: dict[str, bool] = field(default_factory=dict)

    def add(self, matches: list[patterns.Matches]) -> None:
        images: dict[str, set[str]] = defaultdict(set)
        archives: dict[tuple[str, str], None] = {}
        for found in matches:
            self.survey.prefetch(child(*file) for file in found.files)
            kept, strays = without_stray_images(found.files, self.survey)
            self.ignored += [self._name(child(*file)) for file in strays]
            for folder, name in kept:
                if folders.is_image(name):
                    images[folder].add(name)
                else:
                    archives[folder, name] = None
        for folder, name in archives:
            if not self._describes_a_shard(folder, name, archives, images):
                self._add_archive(folder, name)
        for folder, names in images.items():
            self._add_folder(folder, names)
        self.shards, tables = without_stray_tables(self.shards)
        self.ignored += [shard.name for shard in tables]

    def _describes_a_shard(
        self, folder: str, name: str, archives: Container[tuple[str, str]], images: Container[str]
    ) -> bool:
        """Is this the table that img2dataset writes beside each tar, or each folder of files?"""
        stem = name.removesuffix(".parquet")
        has_tar = any((folder, stem + suffix) in archives for suffix in (".tar", ".tar.gz", ".tgz"))
        return stem != name and (has_tar or (stem.isdigit() and child(folder, stem) in images))

    def add_named(self, url: str) -> None:
        folder, name = split_name(url)
        if ARCHIVE.fullmatch(name) and not self.survey.neighbours(folder).get(name):
            self._add_archive(folder, name)
            return
        names = [name for name, is_folder in self.survey.names(url).items() if not is_folder]
        self._add_folder(url, [n for n in names if folders.is_image(n) and not patterns.is_hidden(n)])

    def _name(self, url: str) -> str:
        return printable(redact(url)[len(self.root) :].strip("/")) or "."

    def _is_young(self, infos: Iterable[FileInfo | None]) -> bool:
        before = self.settled_before
        return before is not None and any(info and (info.modified or 0) > before for info in infos)

    def _add_archive(self, folder: str, name: str) -> None:
        stem, suffix = ARCHIVE.findall(name)[0]
        kind: Literal["tar", "parquet"] = "tar" if suffix[0] in "tT" else "parquet"
        url, beside = child(folder, name), self.survey.neighbours(folder)
        sidecars = tuple(name for name in [f"{stem}.parquet"] if kind == "tar" and name in beside)
        infos = [self.survey.describe_in(folder, file) for file in (name, *sidecars)]
        if infos[0] is None:
            self.missing.append(redact(url))
        elif self._is_young(infos) or self._awaits_stats(folder, stem):
            self.pending.append(self._name(url))
        else:
            stamp = " ".join(info.version for info in infos if info)
            self.shards.append(Shard(self._name(url), kind, stamp, infos[0].size, url, files=sidecars))

    def _awaits_stats(self, folder: str, stem: str) -> bool:
        """Is this a shard of a download that has marked others as whole, but not this one?"""
        beside = self.survey.neighbours(folder)
        if folder not in self._has_stats:
            numbered = (name.removesuffix(STATS).isdigit() for name in beside if name.endswith(STATS))
            self._has_stats[folder] = self.trust_stats and any(numbered)
        return self._has_stats[folder] and stem.isdigit() and stem + STATS not in beside

    def _add_folder(self, folder: str, images: Iterable[str]) -> None:
        name = self._name(folder)
        parent, stem = split_name(folder)
        if name != "." and self._awaits_stats(parent, stem):
            self.pending.append(name)
            return
        is_class = name != "." and stem + STATS not in self.survey.neighbours(parent)
        sidecars = folders.sidecars_by_stem(self.survey.neighbours(folder))
        for part, members in folders.split_parts(list(images)):
            if files := self._settled_files(folder, [folders.files_of(image, sidecars) for image in members]):
                stamp, size = folders.part_stamp(files), sum(info.size for info in files.values() if info)
                label = name if is_class else None
                self.shards.append(Shard(name, "folder", stamp, size, folder, part, tuple(files), label))

    def _settled_files(self, folder: str, samples: list[list[str]]) -> dict[str, FileInfo | None]:
        settled = {}
        for names in samples:
            infos = {name: self.survey.describe_in(folder, name) for name in names}
            if self._is_young(infos.values()):
                self.pending.append(self._name(child(folder, names[0])))
            else:
                settled.update(infos)
        return settled
