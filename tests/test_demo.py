import itertools
from pathlib import Path

import pytest

import dataselect
from dataselect import drawings
from dataselect.stages.demo import rare_kinds_kept


def test_the_random_share_is_the_mean_over_all_subsets():
    pool = "aaaaabbbccd"
    figures = [rare_kinds_kept(pool, subset) for subset in itertools.combinations(pool, 4)]
    mean = sum(each["rare_share"] for each in figures) / len(figures)
    assert (figures[0]["rare_kinds"], figures[0]["random_rare_share"]) == (3, pytest.approx(mean))


def test_the_demo_ranks_without_labels_and_ends_in_a_report(tmp_path, backbone, monkeypatch):
    monkeypatch.setattr(drawings, "COUNTS", [14, *[2] * 23])
    outcome = dataselect.demo(tmp_path, backbone=backbone)
    assert (outcome.summary["kept"], outcome.summary["rare_kinds"]) == (6, 23)
    assert "label" not in outcome.manifest.table.column_names
    assert "<html" in Path(outcome.path).read_text()
