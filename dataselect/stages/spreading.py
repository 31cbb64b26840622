"""Running a shard-wise job on a Ray cluster: each task is the job that `--part` would run."""

from collections import Counter
from collections.abc import Callable, Mapping

from dataselect.stages.run import Run
from dataselect.work.sharing import TASKS_PER_SLOT, Cluster, Part


def spread(run: Run, job: Callable[[], None], sizes: Mapping[str, int], name: str, gpus: bool) -> None:
    """`job` does the shards of `run.part`. `sizes` holds the samples that each shard lacks, by its unit."""
    wants_gpus = gpus and run.options.get("device") != "cpu"
    cluster = Cluster.connect(str(run.options["ray"]), run.work, wants_gpus, run.options.get("workers"))
    parts = Counter[Part]()
    for unit, size in sizes.items():
        parts[Part.of(unit, TASKS_PER_SLOT * cluster.slots)] += size

    def as_part(part: Part) -> None:
        # This runs in a task, on its own copy of `run`, which is the one that its copy of `job` refers to.
        run.options.update({"part": str(part), "ray": None, "workers": cluster.threads})
        if cluster.gpus:
            run.options["device"] = "cuda"  # Ray shows a task its own GPU alone
        job()

    with run.progress.task(f"{name} on Ray", parts.total(), "samples") as advance:
        for part, _ in cluster.map(as_part, [part for part, _ in parts.most_common()]):
            advance(parts[part])
    run.facts.setdefault("shards_made", {})[name] = len(sizes)
