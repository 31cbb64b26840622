"""The real command in processes that are forked from one that has imported torch, and that can suffer
a fault at a chosen moment."""

import errno
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        "timm",
        "duckdb",
        "pandas",
        "pyarrow.dataset",
        "sklearn.mixture",
        "snorkel.labeling.model",
        "numba.core.registry",
        "dataselect_cli.main",
        "dataselect.stages.viewing",
        "dataselect.stages.mimic_training",
        "dataselect.sae.training",
        "dataselect.graph.build",
        "dataselect.ranking.order",
    ]
)
SECONDS = 300  # after which a process counts as hung


@dataclass(frozen=True)
class Fault:
    """`action` happens `delay` seconds after the command begins a stage's `change`th change to the disk."""

    stage: str
    action: Callable[[], None]
    change: int = 0
    delay: float = 0


def send(number):
    os.kill(os.getpid(), number)


def fill_disk(ballast):
    """Leave no room on the file system of `ballast`, or if that is None, let no file grow."""
    if ballast is None:
        return resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))
    file = os.open(ballast, os.O_WRONLY | os.O_CREAT)

    def top_up(event, details):
        try:
            while event == "open":
                os.write(file, bytes(1 << 20))
        except OSError as error:
            assert error.errno == errno.ENOSPC

    top_up("open", ())
    sys.addaudithook(top_up)  # replacing a checkpoint frees the old one's room


class Process:
    """Runs in `folder`, with `folder/work` for its work directory, and saves after every step."""

    def __init__(self, folder, *arguments, fault=None, setup=None, env=None):
        folder.mkdir(parents=True, exist_ok=True)
        saving = {"DATASELECT_WORK": str(folder / "work"), "DATASELECT_CHECKPOINT_SECONDS": "0"}
        readers, writers = zip(*(FORKS.Pipe(duplex=False) for _ in range(3)), strict=True)
        settings = (folder, list(map(str, arguments)), {**os.environ, **saving, **(env or {})})
        self._process = FORKS.Process(target=_main, args=(*settings, writers, fault, setup), daemon=True)
        self._process.start()
        self.pid, self._texts = self._process.pid, [bytearray() for _ in readers]
        self._readers = [
            threading.Thread(target=_drain, args=pair, daemon=True)
            for pair in zip(readers, self._texts, strict=True)
        ]
        for writer, reader in zip(writers, self._readers, strict=True):
            writer.close()
            reader.start()

    stdout = property(lambda self: self._texts[0].decode())
    stderr = property(lambda self: self._texts[1].decode())

    @property
    def changes(self):
        """The stage and the time of each change that it made to the disk."""
        lines = (line.split() for line in self._texts[2].decode().splitlines())
        return [(stage, float(moment)) for stage, moment in lines]

    def wait(self, *codes):
        self._process.join(SECONDS)
        self.ended = time.monotonic()
        self._process.kill()
        for reader in self._readers:
            reader.join(SECONDS)
        self.code = self._process.exitcode
        assert self.code in (codes or [0]), f"exit {self.code}: {self.stderr}"
        return self

    def until(self, condition):
        deadline = time.monotonic() + SECONDS
        while not condition():
            assert self._process.is_alive() and time.monotonic() < deadline, self.stderr
            time.sleep(0.01)
        return self

    def until_it_says(self, words):
        return self.until(lambda: words in self.stderr)

    def until_paused(self):
        return self.until_it_says(PAUSED)

    def resume(self):
        os.kill(self.pid, signal.SIGUSR1)
        return self

    def has_orphans(self):
        try:
            os.killpg(self.pid, 0)
        except ProcessLookupError:
            return False
        return True


PAUSED = "(paused)"


def pause():
    """An action that holds its thread until `Process.resume`."""
    print(PAUSED, file=sys.stderr, flush=True)
    signal.sigwait([signal.SIGUSR1])


def run(folder, *arguments, code=0, **options):
    return Process(folder, *arguments, **options).wait(code)


def _drain(connection, text):
    with connection:
        while chunk := os.read(connection.fileno(), 1 << 16):
            text += chunk


def _main(folder, arguments, environment, pipes, fault, setup):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, pipe in zip((1, 2), pipes, strict=False):
        os.dup2(pipe.fileno(), descriptor)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    if setup:
        setup()
    sys.addaudithook(_watcher(folder, pipes[2].fileno(), fault))
    sys.argv = ["dataselect", *arguments]
    from dataselect_cli.main import main

    main()


def _watcher(folder, log, fault):
    counts, counting = Counter(), threading.Lock()

    def watch(event, details):
        if not (stage := _changed_stage(folder, event, details)):
            return
        os.write(log, f"{stage} {time.monotonic()}\n".encode())
        with counting:
            is_now = fault and (stage, counts[stage]) == (fault.stage, fault.change)
            counts[stage] += 1
        if is_now and fault.delay:
            threading.Timer(fault.delay, fault.action).start()
        elif is_now:
            fault.action()

    return watch


def _changed_stage(folder, event, details):
    """The stage whose files an audit event is about to change, if any."""
    if event not in ("open", "os.rename", "os.remove", "os.mkdir") or isinstance(details[0], int):
        return None
    path = os.fsdecode(details[0])
    # Arrow writes unseen, but its file is then opened to be synced.
    if event == "open" and not (details[2] & (os.O_WRONLY | os.O_RDWR) or path.endswith(".tmp")):
        return None
    if not path.startswith(f"{folder}/"):
        return None
    first, *rest = Path(path).relative_to(folder).parts
    if first == "work":
        return rest[0] if len(rest) > 1 else None
    return "output" if first.endswith(".tmp") else "staging" if first.startswith(".dataselect") else None
