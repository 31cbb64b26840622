"""The package as users install it, run from outside the checkout. Its dependencies are this environment's."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def pip(command, *arguments):
    call(sys.executable, "-m", "pip", command, "--no-deps", "--no-build-isolation", "--no-index", *arguments)


@contextmanager
def read_only(folder):
    """Root ignores permissions, so it gets a mount."""
    if os.geteuid():
        call("chmod", "-R", "a-w", folder)
        undo = ["chmod", "-R", "u+w", folder]
    elif subprocess.run(["mount", "--bind", "-o", "ro", folder, folder], capture_output=True).returncode:
        pytest.skip("root may not mount here, so nothing can be made read-only")
    else:
        undo = ["umount", "-l", folder]
    try:
        assert not os.access(folder, os.W_OK)
        yield
    finally:
        call(*undo)


def run_main_job(job, site, folder):
    """Everything from the images to a manifest. There is no home to write to but `site`."""
    settings = {"PYTHONPATH": str(site), "HOME": str(site), "XDG_CACHE_HOME": str(site / "cache")}
    options = {"cwd": folder, "env": os.environ | settings}
    where = call(sys.executable, "-c", "import dataselect_cli; print(dataselect_cli.__file__)", **options)
    assert where.startswith(str(site))
    backbone = job.commands["extract"][-1]
    dataselect = site / "bin" / "dataselect"
    call(dataselect, "rank", job.pool, "--backbone", backbone, "--ratio", 0.25, "-o", "keep.csv", **options)
    assert len((folder / "keep.csv").read_text().splitlines()) == 1 + 8


def test_a_wheel_in_a_read_only_place(job, tmp_path):
    pip("wheel", "--wheel-dir", tmp_path, ROOT)
    pip("install", "--target", site := tmp_path / "site", *tmp_path.glob("*.whl"))
    assert {path.name for path in site.glob("*") if path.suffix != ".dist-info"} == {
        "bin",
        "dataselect",
        "dataselect_cli",
    }
    files = [path for path in (ROOT / "dataselect").rglob("*.*") if "__pycache__" not in path.parts]
    assert all((site / path.relative_to(ROOT)).exists() for path in files)  # the report's templates too
    with read_only(site):
        run_main_job(job, site, tmp_path)


@pytest.mark.skipif(not (shutil.which("git") and (ROOT / ".git").exists()), reason="this is no git checkout")
def test_an_install_from_git(job, tmp_path):
    pip("install", "--target", site := tmp_path / "site", f"git+{ROOT.as_uri()}")
    run_main_job(job, site, tmp_path)
