"""Near-copies: the maths on thumbnails, and `filter --dedup` and `--unlike`."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageDraw, ImageFont
from pool_files import encoded, put, put_parquet, put_tar

import dataselect
from dataselect import DataselectError, Manifest, UsageError
from dataselect.duplicates import search
from dataselect.duplicates.alignment import align, blurred
from dataselect.duplicates.groups import find_groups
from dataselect.duplicates.search import Finder
from dataselect.duplicates.thumbnails import Thumbnails, shrink
from dataselect.progress import Silent
from dataselect.stages.duplicates import last_duplicates
from dataselect.stages.run import open_run


def scene(seed, width=120, height=96):
    """Coloured blobs at three scales, as in a photo."""
    random, total = np.random.default_rng(seed), 0
    for cell in (40, 16, 6):
        grid = random.integers(0, 256, (height // cell, width // cell, 3), np.uint8)
        total = total + np.asarray(Image.fromarray(grid).resize((width, height), Image.BICUBIC), float) / 3
    return Image.fromarray(total.astype(np.uint8))


def jpeg(image, quality=95):
    return encoded(image, quality=quality)


def copies(image):
    cropped = image.crop((9, 2, image.width - 4, image.height - 9))
    return [jpeg(image.resize((80, 64))), jpeg(image, 40), jpeg(cropped), jpeg(cropped.resize((90, 60)), 60)]


def groups(files, workers=1):
    thumbnails = Thumbnails.empty(len(files))
    for row, data in enumerate(files):
        thumbnails.put(row, shrink(data))
    return find_groups(Finder(thumbnails, workers, Silent())).tolist()


def test_alignment_recovers_the_crop():
    image = scene(0)
    first, second = (
        shrink(jpeg(each))["fine"].reshape(1, 48, 48) for each in (image, image.crop((6, 0, 114, 90)))
    )
    warps = np.tile([1.0, 0.0], (1, 2, 1))
    assert align(blurred(first, 4), blurred(second, 4), warps, 20) > 0.99
    np.testing.assert_allclose(warps[0], [[120 / 108, 0], [96 / 90, 6 / 90]], atol=0.01)


@pytest.mark.parametrize("exact_rows", [search.EXACT_ROWS, 0])
def test_copies_join_their_original_with_or_without_the_index(monkeypatch, exact_rows):
    monkeypatch.setattr(search, "EXACT_ROWS", exact_rows)
    originals = [scene(seed) for seed in range(150)]
    files = [*map(jpeg, originals), *(copy for image in originals[:40] for copy in copies(image))]
    assert groups(files, workers=2) == [*range(150), *np.repeat(range(40), 4)]


def test_a_burst_of_tight_clusters_is_one_group():
    image = scene(0)
    crops = [image.crop((cut, cut, 120 - cut, 96)) for cut in (0, 3, 6)]
    burst = [jpeg(crop, quality) for crop in crops for quality in range(95, 70, -1)]
    assert groups([*burst, *burst[-1:] * 30, jpeg(scene(1))]) == [0] * 105 + [105]


def test_the_frames_of_a_pan_do_not_chain():
    wide = scene(0, width=360)
    centres = np.array(groups([jpeg(wide.crop((left, 0, left + 120, 96))) for left in range(0, 240, 6)]))
    assert 6 * np.abs(centres - np.arange(40)).max() <= 0.3 * 120 and 4 <= len(set(centres)) <= 14


def page(seed):
    random, image = np.random.default_rng(seed), Image.new("RGB", (300, 400), "white")
    text = "\n".join("".join(random.choice(list("etaoinshrdlu  "), 50)) for _ in range(24))
    ImageDraw.Draw(image).multiline_text((20, 20), text, "black", ImageFont.load_default(11))
    return image


def test_images_that_are_only_alike_stay():
    def pasted(seed):
        (image := scene(0)).paste(scene(seed).resize((36, 30)), (40, 30))
        return image

    brightness, blue, red = scene(1).convert("YCbCr").split()
    recoloured = Image.merge("YCbCr", (brightness, red, blue)).convert("RGB")
    flat = [Image.new("RGB", (64, 64), colour) for colour in ("black", "white", "grey", "red", "#202020")]
    images = [*map(pasted, range(10, 16)), scene(1), recoloured, *flat, *map(page, range(8))]
    assert groups([*map(jpeg, images)]) == list(range(len(images)))


def test_a_copy_that_is_stored_turned_or_in_another_mode_is_found():
    image, exif = scene(0), Image.Exif()
    exif[274] = 6
    turned = encoded(image.transpose(Image.ROTATE_90), exif=exif)
    files = [
        encoded(image, "PNG"),
        turned,
        encoded(image.convert("CMYK")),
        encoded(image.convert("RGBA"), "WEBP"),
    ]
    assert len(set(groups(files))) == 1


def test_one_image_and_identical_images():
    blank = jpeg(Image.new("RGB", (1, 1)))
    assert (groups([blank]), groups([blank] * 20)) == ([0], [0] * 20)


def put_images(path, files, **fields):
    members = {}
    for key, data in files.items():
        members[f"{key}.jpg"] = data
        members |= {f"{key}.{name}": values[key].encode() for name, values in fields.items() if key in values}
    return put_tar(path, members)


def keys(outcome):
    return outcome.manifest.table["key"].to_pylist()


@pytest.fixture
def pool(tmp_path):
    """Group a has a small copy first. In group b, the best copy has the label that the others outvote."""
    a, b = copies(scene(0)), copies(scene(1))
    first = {"broken": b"no image", "a1": a[0], "b0": jpeg(scene(1)), "b1": b[0], "c": jpeg(scene(2))}
    put_images(tmp_path / "pool/0.tar", first, cls={"a1": "0", "b0": "2", "b1": "1", "c": "2"})
    second = {"a0": jpeg(scene(0)), "b2": b[1], "b3": jpeg(scene(1), 90)}
    put_images(tmp_path / "pool/1.tar", second, cls={"a0": "0", "b2": "1"})
    return tmp_path / "pool"


def test_the_best_copy_with_the_commonest_label_stays_and_the_groups_are_stored(pool):
    outcome = dataselect.filter(pool, dedup=True)
    assert keys(outcome) == ["c", "a0", "b2"]
    assert outcome.summary["dropped"] == {"that cannot be decoded": 1, "by --dedup": 4}
    dataselect.clean()
    with open_run("report", (), {}) as run:
        table = last_duplicates(run).to_pydict()
    assert table == pq.read_table(outcome.summary["duplicates"]).to_pydict()
    assert table["key"] == ["b2", "b0", "b3", "b1", "a0", "a1"] and table["group"] == [0, 0, 0, 0, 1, 1]
    assert table["kept"] == [True, False, False, False, True, False] and min(table["similarity"]) > 0.8
    assert dataselect.filter(pool, dedup=True).summary["made"] == {}
    put_images(pool / "1.tar", {"a0": jpeg(scene(7))})
    with open_run("report", (), {}) as run:
        assert last_duplicates(run) is None


def test_the_copy_that_stays_has_passed_the_other_rules(pool):
    assert keys(dataselect.filter(pool, dedup=True, where="key not in ('a0', 'b2', 'b0')")) == [
        "a1",
        "b1",
        "c",
    ]
    assert keys(dataselect.filter(pool, dedup=True, where="key in ('c', 'a1')")) == ["a1", "c"]
    assert len(keys(dataselect.filter(pool, dedup=True, count=2))) == 2


def test_a_ranking_keeps_its_earliest_copy_and_scores_choose_the_label(pool):
    names = {"shard": ["0.tar", "0.tar", "1.tar", "1.tar"], "key": ["a1", "b1", "a0", "b2"]}
    ranked = Manifest(pa.table({**names, "rank": [1, 2, 3, 4]}))
    assert keys(dataselect.filter(pool, dedup=True, within=ranked)) == ["a1", "b1"]
    names = {"shard": ["0.tar", "1.tar", "0.tar"], "key": ["b1", "b2", "b0"]}
    scored = Manifest(pa.table({**names, "keep_probability": [0.7, 0.6, 0.9]}))
    assert keys(dataselect.filter(pool, dedup=True, within=scored)) == ["b0"]


def test_with_mimic_a_better_copy_with_a_wrong_label_goes(tmp_path):
    labels = [n % 4 for n in range(120)]
    vectors = np.eye(8)[labels] + 0.1 * np.random.default_rng(0).normal(size=(120, 8))
    images = [jpeg(scene(n), 60) for n in range(120)] + [jpeg(scene(n)) for n in range(8)]
    columns = {
        "jpg": images,
        "label": labels + [(n + 1) % 4 for n in range(8)],
        "vector": [*vectors, *vectors[:8]],
    }
    dataselect.mimic_train(put_parquet(tmp_path / "pool/0.parquet", columns), embeddings="vector")
    everything = keys(dataselect.filter())
    # With a budget the votes drop nothing, so the choice is --dedup's alone.
    assert sorted(keys(dataselect.filter(mimic=True, dedup=True, ratio=1))) == sorted(everything[:120])
    assert set(keys(dataselect.filter(dedup=True))) >= set(everything[120:])


def test_an_interrupted_search_carries_on(pool, monkeypatch):
    monkeypatch.setenv("DATASELECT_CHECKPOINT_SECONDS", "0")
    monkeypatch.setattr(search, "BLOCK", 2)
    asked, likeness = [], search.likeness

    def interrupted(thumbnails, first, second):
        asked.append(first.tolist())
        if len(asked) == 3:
            raise KeyboardInterrupt
        return likeness(thumbnails, first, second)

    monkeypatch.setattr(search, "likeness", interrupted)
    with pytest.raises(KeyboardInterrupt):
        dataselect.filter(pool, dedup=True, workers=1)
    assert keys(dataselect.filter(pool, dedup=True, workers=1)) == ["c", "a0", "b2"]
    assert asked[3] == asked[2] != asked[0]


def test_unlike_drops_every_copy_of_a_test_image_and_names_it(tmp_path, pool):
    put(tmp_path / "test/broken.jpg", b"no image")
    put(tmp_path / "test/other.jpg", jpeg(scene(9)))
    put(tmp_path / "test/second.jpg", copies(scene(1))[3])
    outcome = dataselect.filter(pool, unlike=tmp_path / "test")
    assert keys(outcome) == ["a1", "c", "a0"]
    table = pq.read_table(outcome.summary["unlike"]).to_pydict()
    assert table["key"] == ["b0", "b1", "b2", "b3"] and set(table["test_key"]) == {"second.jpg"}
    assert keys(dataselect.filter(pool, unlike=tmp_path / "test", dedup=True)) == ["c", "a0"]


def test_unlike_refuses_what_would_leave_copies_in(tmp_path, pool):
    whole = put_images(tmp_path / "test/0.tar", {"a": jpeg(scene(0))}).read_bytes()
    put(tmp_path / "test/1.tar", whole[:3000])
    with pytest.raises(DataselectError, match=r"1\.tar"):
        dataselect.filter(pool, unlike=tmp_path / "test", max_bad_shards=1)
    with pytest.raises(UsageError, match="--unlike needs a SOURCE"):
        dataselect.filter(pool, unlike="")
    with pytest.raises(DataselectError, match="--dedup compares images"):
        dataselect.filter(put_parquet(tmp_path / "texts/0.parquet", {"text": ["a", "b"]}), dedup=True)


def test_a_dry_run_plans_the_thumbnails(tmp_path, pool):
    plan = dataselect.filter(pool, dedup=True, unlike=pool / "0.tar", dry_run=True).summary["plan"]
    assert [step["stage"] for step in plan] == ["thumbnails"] and not (tmp_path / "work").exists()
