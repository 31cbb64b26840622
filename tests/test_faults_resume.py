"""A run that is killed, interrupted or out of disk carries on to the undisturbed run's results."""

import ctypes
import fcntl
import os
import random
import shutil
import signal
import subprocess
import termios
import threading
import time
from functools import partial
from types import SimpleNamespace

import pytest
from processes import Fault, Process, fill_disk, run, send
from running import COMMAND
from whole_job import finished_files

import dataselect
from dataselect.errors import DataselectError
from dataselect.work.plan import disk_in_words
from dataselect.work.space import SWITCH, check_space

KILLS = int(os.environ.get("DATASELECT_KILLS", 2))
STAGES = {"index", "catalog", "tokens", "extract", "train-sae", "encode", "build-graph", "rank", "output"}
STAGES |= {"staging", "features", "mimic-reference", "mimic-train", "mimic-votes"}
kill = partial(send, signal.SIGKILL)


def in_every_stage(job, folder, suffer):
    """Run the job with one fault in the first half of each stage. `suffer` runs a command up to it."""
    stages, draw = job.by_stage(), random.Random(0)
    assert stages.keys() >= STAGES
    chosen = [
        draw.choice(moments[: len(moments) // 2]) for name, moments in stages.items() if name != "pools"
    ]
    job.before("extract", folder)
    finished = {}
    for name, arguments in job.commands.items():
        for moment in sorted((each for each in chosen if each.command == name), key=job.moments.index):
            suffer(arguments, moment)
            job.check_nothing_partial(folder)
            finished = finished_files(folder) | finished
        run(folder, *arguments)
    job.check_same(folder)
    assert finished.items() <= finished_files(folder).items()


def test_a_kill_in_every_stage(job, tmp_path):
    def suffer(arguments, moment):
        run(tmp_path, *arguments, fault=moment.fault(kill), code=-signal.SIGKILL)

    in_every_stage(job, tmp_path, suffer)
    assert not [*tmp_path.rglob(".*.tmp"), *tmp_path.glob(".dataselect*")]


@pytest.mark.parametrize("seed", range(KILLS))
def test_a_kill_at_a_random_moment(job, tmp_path, seed):
    """`DATASELECT_KILLS=100` makes it a hundred, which go round the stages."""
    draw, stages = random.Random(seed), list(job.by_stage().values())
    moment = draw.choice(stages[7 * seed % len(stages) if len(stages) > KILLS else seed % len(stages)])
    for into_gap in (draw.random(), 0):  # a delayed kill may come after the end, on a faster day
        shutil.rmtree(tmp_path)
        job.before(moment.command, tmp_path)
        killed = Process(tmp_path, *job.commands[moment.command], fault=moment.fault(kill, into_gap))
        if killed.wait(0, -signal.SIGKILL).code:
            break
    assert killed.code == -signal.SIGKILL
    job.check_nothing_partial(tmp_path)
    finished, names = finished_files(tmp_path), list(job.commands)
    for name in names[names.index(moment.command) :]:
        run(tmp_path, *job.commands[name])
    job.check_same(tmp_path)
    assert finished.items() <= finished_files(tmp_path).items()


def test_a_killed_encode_keeps_single_samples_and_redoes_only_the_rest(job, tmp_path):
    job.before("rank", tmp_path)
    middle = len(job.by_stage()["encode"]) * 3 // 8
    run(tmp_path, "encode", fault=Fault("encode", kill, middle), code=-signal.SIGKILL)
    kept = len(list(tmp_path.glob("work/encode/*/part-*")))  # here, a sample each
    assert 8 < kept < 16
    assert f"encode: {32 - kept} images" in run(tmp_path, "encode").stderr


def test_a_signal_in_every_stage(job, tmp_path):
    signals = iter([signal.SIGINT, signal.SIGTERM] * len(job.by_stage()))

    def suffer(arguments, moment):
        number = next(signals)
        stopped = run(tmp_path, *arguments, fault=moment.fault(partial(send, number)), code=128 + number)
        assert stopped.stderr.endswith("Interrupted; the same command carries on from here.\n")
        assert not (stopped.stdout or stopped.has_orphans() or "Traceback" in stopped.stderr)

    in_every_stage(job, tmp_path, suffer)


def stuck_in_native_code():
    """Waits for a lock that it holds, in a call that no signal ends."""
    threading.Timer(0.1, send, [signal.SIGTERM]).start()
    library, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    library.pthread_mutex_init(mutex, None)
    while True:
        library.pthread_mutex_lock(mutex)


@pytest.mark.parametrize("workers", [1, 2], ids=["the main thread", "a worker"])
def test_a_signal_ends_a_run_that_is_stuck(job, tmp_path, workers):
    arguments = [*job.commands["extract"], "--workers", workers]
    stopped = run(tmp_path, *arguments, fault=Fault("index", stuck_in_native_code, 3), code=143)
    assert stopped.ended - next(time for stage, time in stopped.changes if stage == "index") < 5 + 5 * busy()
    assert not stopped.has_orphans()


def busy():
    """Tests allow for a machine that has more to do than cores."""
    return os.getloadavg()[0] > os.cpu_count()


def test_a_signal_to_the_installed_command_while_it_waits_for_stdin(job):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "filter", job.pool, "--within", "-"], text=True, **pipes) as waiting:
        waiting.stdin.write("x" * 60_000)
        waiting.stdin.flush()
        while unread(waiting.stdin):
            time.sleep(0.01)
        waiting.terminate()
        assert (waiting.wait(60), waiting.stdout.read()) == (143, "")


def unread(pipe):
    return any(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))


@pytest.fixture
def small_disk(tmp_path):
    """A folder, and the file that fills its disk. That is None where the tests may mount nothing."""
    (folder := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", folder]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        yield folder, None
        return
    yield folder, folder / "ballast"
    subprocess.run(["umount", "-l", folder], check=True)


def test_a_full_disk_in_every_stage(job, small_disk):
    folder, ballast = small_disk

    def suffer(arguments, moment):
        fill = partial(fill_disk, ballast)
        if moment.stage == "output":  # its first visible change comes after its last write
            run(folder, *arguments[:-2])
            failed = run(folder, *arguments, setup=fill, code=1)
        else:
            failed = run(folder, *arguments, fault=moment.fault(fill), code=1)
        assert "free some space" in failed.stderr.splitlines()[-1], moment
        assert not (failed.stdout or "Traceback" in failed.stderr)
        (folder / "ballast").unlink(missing_ok=True)

    in_every_stage(job, folder, suffer)


def test_work_that_cannot_fit_is_refused_before_it_starts(job, small_disk):
    folder, ballast = small_disk
    if ballast is None:
        pytest.skip("the tests may not mount a small file system")
    failed = run(folder, "extract", job.pool, "--backbone", "dinov2-base", "--image-size", 2048, code=1)
    assert f"This needs about 1.05 GB in {folder / 'work'}" in failed.stderr
    assert not (folder / "work" / "tokens").exists()


def test_an_unknown_backbone_is_refused_by_its_true_size_and_not_by_a_guess(job, backbone, monkeypatch):
    tokens = 32 * 16 * 32 * 2  # images, patches, width, bytes; the guess is 600 times that
    disk = SimpleNamespace(total=1 << 30, free=tokens - 1)
    monkeypatch.setattr("dataselect.work.space.LONG_WORK", 1)
    monkeypatch.setattr("shutil.disk_usage", lambda _: disk)
    with pytest.raises(DataselectError, match=r"This needs about 32\.8 kB"):
        dataselect.extract(job.pool, backbone=backbone)
    disk.free = tokens
    assert dataselect.extract(job.pool, backbone=backbone).summary["images"] == 32


def test_a_disk_with_no_room_for_temporary_files_is_refused_before_the_long_work(job, tmp_path, monkeypatch):
    tokens = 32 * 256 * 384 * 2  # images, patches, width, bytes
    monkeypatch.setattr("dataselect.work.space.LONG_WORK", 1)
    monkeypatch.setattr("dataselect.work.plan.LARGEST_IN_MEMORY", 0)
    plan = dataselect.rank(job.pool, dry_run=True).summary["plan"]
    assert (plan[0]["bytes"], plan[1]["temporary_bytes"]) == (tokens, tokens)
    disk = SimpleNamespace(total=1 << 30, free=sum(step["bytes"] for step in plan))
    monkeypatch.setattr("shutil.disk_usage", lambda _: disk)
    with pytest.raises(DataselectError, match="This needs about"):
        dataselect.rank(job.pool)
    assert not (tmp_path / "work" / "tokens").exists()


def test_temporary_files_count_one_step_at_a_time():
    plan = [{"bytes": kept, "temporary_bytes": passing} for kept, passing in ((70, 0), (1, 70), (9, 50))]
    assert disk_in_words(plan, "here") == "about 80 bytes here, and 141 bytes at the peak"
    assert disk_in_words(plan[:1], "here") == "about 70 bytes here"


def test_the_disk_check_can_be_overruled(tmp_path, monkeypatch):
    with pytest.raises(DataselectError, match=f"{SWITCH}=0"):
        check_space(tmp_path / "not" / "yet", 1 << 60)
    monkeypatch.setenv(SWITCH, "0")
    check_space(tmp_path, 1 << 60)
