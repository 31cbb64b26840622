"""Pick the part of a large training set that is worth training on.

Every command is a function here. Each is imported on first use, so `import dataselect` costs nothing.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

from dataselect.errors import DataselectError, UsageError

# Arrow's allocator otherwise reserves 1 GiB on first use, which counts against a scheduler's `ulimit`.
os.environ.setdefault("MIMALLOC_ARENA_RESERVE", "64MiB")

if TYPE_CHECKING:
    from dataselect.manifests.formats import read_manifest as read_manifest
    from dataselect.manifests.model import Manifest as Manifest
    from dataselect.manifests.subset import open_subset as open_subset
    from dataselect.mimic.score import GradMimic as GradMimic
    from dataselect.stages.build_graph import build_graph as build_graph
    from dataselect.stages.clean import clean as clean
    from dataselect.stages.demo import demo as demo
    from dataselect.stages.encode import encode as encode
    from dataselect.stages.evaluate import evaluate as evaluate
    from dataselect.stages.extract import extract as extract
    from dataselect.stages.filter import filter as filter
    from dataselect.stages.mimic_train import mimic_train as mimic_train
    from dataselect.stages.options import Outcome as Outcome
    from dataselect.stages.rank import rank as rank
    from dataselect.stages.report import report as report
    from dataselect.stages.status import status as status
    from dataselect.stages.train_sae import train_sae as train_sae

_HOMES = {
    "GradMimic": "mimic.score",
    "Manifest": "manifests.model",
    "Outcome": "stages.options",
    "build_graph": "stages.build_graph",
    "clean": "stages.clean",
    "demo": "stages.demo",
    "encode": "stages.encode",
    "evaluate": "stages.evaluate",
    "extract": "stages.extract",
    "filter": "stages.filter",
    "mimic_train": "stages.mimic_train",
    "open_subset": "manifests.subset",
    "rank": "stages.rank",
    "read_manifest": "manifests.formats",
    "report": "stages.report",
    "status": "stages.status",
    "train_sae": "stages.train_sae",
}

__all__ = ["DataselectError", "UsageError"]
__all__ += _HOMES


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dataselect' has no attribute {name!r}")
    return getattr(importlib.import_module(f"dataselect.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
