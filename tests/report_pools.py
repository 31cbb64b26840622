"""A ranked pool whose names and texts would run as markup, and a way to read its page."""

import base64
import io
import re
from dataclasses import dataclass
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
from PIL import Image
from pool_files import put_tar
from running import CLASSES, patchwork

import dataselect

MARKUP = "<img src=x onerror=alert(1)>\"'&amp;{{7*7}}"
LABELS = [f"{MARKUP}ant", "bee" * 60, "قطة\u202e", "</style><script>document.title=1</script>"]
SAMPLES, WRONG = 80, (5, 22, 47)
SAE = {"latents": 64, "k": 4, "steps": 30}


def key_of(number):
    return f"{number:03}{MARKUP}"


def members(numbers):
    found = {}
    for number in numbers:
        found[f"{key_of(number)}.png"] = patchwork(number)
        found[f"{key_of(number)}.cls"] = LABELS[(number + (number in WRONG)) % CLASSES].encode()
        found[f"{key_of(number)}.txt"] = f"https://me:hunter2@host/{number}?token=hunter2 {MARKUP}".encode()
    return found


@dataclass(frozen=True)
class Ranked:
    home: Path
    backbone: str

    @classmethod
    def make(cls, home, backbone):
        ranked, spoilt = (
            cls(home, backbone),
            {"cut.png": b"no image", "cut.cls": b"bee" * 60, "lost.txt": b"a"},
        )
        put_tar(ranked.pool / "a.tar", members(range(SAMPLES // 2)))
        put_tar(ranked.pool / "b<i>.tar", members(range(SAMPLES // 2, SAMPLES)) | spoilt)
        put_tar(ranked.test / "test.tar", members(range(200, 240)))
        dataselect.extract(ranked.pool, backbone=backbone, work=ranked.work)
        dataselect.train_sae(**SAE, work=ranked.work)
        dataselect.rank(count=20, output=ranked.manifest, work=ranked.work)
        return ranked

    pool = property(lambda self: self.home / "pool")
    test = property(lambda self: self.home / "test")
    work = property(lambda self: self.home / "work")
    manifest = property(lambda self: self.home / "keep.parquet")


class Page(HTMLParser):
    """A report's text, its cards by section, and its tags."""

    def __init__(self, outcome):
        super().__init__()
        self.summary, self.html = outcome.summary, Path(outcome.path).read_text()
        self.tags, self.cards, self._texts, self._section = set(), {}, {}, "header"
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        attributes = dict(attributes)
        if tag in ("section", "footer"):
            self._section = attributes["id"]
        elif attributes.get("class") == "picture":
            self.cards.setdefault(self._section, []).append({"name": attributes["title"], "pictures": []})
        elif tag == "img":
            data = base64.b64decode(attributes["src"].removeprefix("data:image/jpeg;base64,"))
            self.cards[self._section][-1]["pictures"].append(np.array(Image.open(io.BytesIO(data))))

    def handle_data(self, data):
        self._texts.setdefault(self._section, []).append(data)

    @property
    def sections(self):
        return list(self._texts)[1:]

    def text(self, section):
        return " ".join("".join(self._texts[section]).split())

    def numbers(self, section):
        """Of the samples on a section's cards."""
        return [int(re.search(r" / (\d+)", card["name"])[1]) for card in self.cards[section]]


def page_of(manifest, *arguments, **options):
    return Page(dataselect.report(manifest, *arguments, **options))
