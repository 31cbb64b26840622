"""Sharing shard-wise work between machines: `--part I/N`, and `--ray ADDRESS`."""

import logging
import re
import signal
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from dataselect.errors import DataselectError, UsageError
from dataselect.work.directory import Work
from dataselect.work.results import digest

RETRIES = 3  # of a task whose process or machine died
TASKS_PER_SLOT = 4  # more even out the machines' loads; fewer load the model less often
MOST_THREADS = 8  # of one task that has no GPU
CONNECT_SECONDS = 10
_OWN_JOBS: set[str] = set()  # those that we connected for, as against the calling program


@dataclass(frozen=True)
class Part:
    """A share of the shards. It goes by their names, so a new shard moves no other."""

    index: int = 0
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> "Part":
        found = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
        if not found or int(found[1]) >= int(found[2]):
            raise UsageError(f"--part {text} is not I/N with I from 0 to N-1; four parts are 0/4 to 3/4.")
        return cls(int(found[1]), int(found[2]))

    @classmethod
    def of(cls, name: str, count: int) -> "Part":
        return cls(int(digest(name), 16) % count, count)

    def __contains__(self, name: str) -> bool:
        return self.count == 1 or self.of(name, self.count) == self

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"


@dataclass(frozen=True)
class Cluster:
    """Ray's machines, as slots that each run one task at a time."""

    work: Work
    slots: int
    threads: int  # per slot
    gpus: int  # per slot

    @classmethod
    def connect(cls, address: str, work: Work, gpus: bool = False, threads: int | None = None) -> "Cluster":
        """With `gpus`, a slot is one GPU if the cluster has any."""
        nodes = [node["Resources"] for node in _ray(address).nodes() if node["Alive"]]
        return cls(work, *plan_slots(nodes, gpus, threads))

    def map[Item, Output](
        self, function: Callable[[Item], Output], items: Sequence[Item]
    ) -> Iterator[tuple[Item, Output]]:
        """In the order that they end. The first error is raised once the other items are done."""
        import ray

        task: Any = ray.remote(num_cpus=self.threads, num_gpus=self.gpus, max_retries=RETRIES)(_call)
        shared, waiting = ray.put((self.work, function)), list(reversed(items))
        running: dict[Any, Item] = {}
        errors: list[Exception] = []
        try:
            while waiting or running:
                while waiting and len(running) < TASKS_PER_SLOT * self.slots:
                    running[task.remote(shared, waiting[-1])] = waiting[-1]
                    waiting.pop()
                for ended in ray.wait(list(running))[0]:
                    item = running.pop(ended)
                    try:
                        yield item, ray.get(ended)
                    except ray.exceptions.RayError as error:
                        errors.append(_explained(error))
        finally:
            _end(ray, list(running))
        if errors:
            raise errors[0]


def plan_slots(nodes: Sequence[dict[str, float]], gpus: bool, threads: int | None) -> tuple[int, int, int]:
    """The number of slots, and the threads and GPUs of each, from the resources of each node."""
    sizes = [(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes if node.get("CPU", 0) >= 1]
    if gpus and (with_gpus := [size for size in sizes if size[1]]):
        most = max(1, min(cores // count for cores, count in with_gpus))
        return sum(count for _, count in with_gpus), min(threads or most, most), 1
    if not sizes:
        raise DataselectError("No node of the Ray cluster has a CPU to offer; start its workers first.")
    most = min(cores for cores, _ in sizes)
    threads = min(threads or MOST_THREADS, most)
    return sum(cores // threads for cores, _ in sizes), threads, 0


def _call[Item, Output](shared: tuple[Work, Callable[[Item], Output]], item: Item) -> Output:
    work, function = shared
    if not work.exists:
        raise DataselectError(
            f"The Ray node {socket.gethostname()} does not see {work.path}; give a shared --work."
        )
    return function(item)


def _end(ray: Any, tasks: list[Any]) -> None:
    """Ending the job ends its tasks. A cancel that crosses a task's reply can make Ray abort this process."""
    if tasks and ray.get_runtime_context().get_job_id() in _OWN_JOBS:
        ray.shutdown()
        return
    for task in tasks:
        ray.cancel(task, force=True)


def _explained(error: Exception) -> Exception:
    if isinstance(cause := getattr(error, "cause", None), Exception):
        return cause
    return DataselectError(
        f"A Ray task was lost {RETRIES + 1} times ({type(error).__name__}); "
        "see to the cluster, and the same command carries on."
    )


def _ray(address: str) -> Any:
    """The module, connected. A program that has called `ray.init` itself keeps its cluster."""
    try:
        import ray
    except ImportError:
        raise DataselectError("--ray needs Ray; install it with: pip install 'dataselect[ray]'.") from None
    if not ray.is_initialized():
        try:
            _knock(address)
            with _keeping_sigterm():
                ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
            _OWN_JOBS.add(ray.get_runtime_context().get_job_id())
        except (OSError, ValueError):
            raise DataselectError(
                f"No Ray cluster answers at {address}; give --ray the head's HOST:PORT, or auto on a node."
            ) from None
    return ray


def _knock(address: str) -> None:
    """Ray itself would try a wrong address for minutes."""
    if address != "auto":
        host, _, port = address.removeprefix("ray://").rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """`ray.init` installs a handler that exits with 15."""
    before = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            with suppress(TypeError):  # a handler that was not set from Python
                signal.signal(signal.SIGTERM, before)
