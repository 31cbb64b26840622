"""Descriptions of outputs, built or not, and the fingerprints that name them."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

DIGEST_LENGTH = 24  # hex digits


def digest(content: Any) -> str:
    """A short hash of bytes, an array, or anything that JSON can hold."""
    if isinstance(content, np.ndarray):
        content = np.ascontiguousarray(content).data
    elif not isinstance(content, bytes):
        content = json.dumps(content, sort_keys=True).encode()
    return hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]


@dataclass(frozen=True)
class Result:
    """All that changes an output, and nothing else."""

    stage: str
    version: int  # raised whenever the same settings and inputs would give other files
    settings: Mapping[str, Any] = field(default_factory=dict)
    inputs: Mapping[str, str | None] = field(default_factory=dict)  # fingerprints and digests, by name

    @property
    def description(self) -> dict[str, Any]:
        return {
            "stage": self.stage,
            "version": self.version,
            "settings": dict(self.settings),
            "inputs": dict(self.inputs),
        }

    @cached_property
    def fingerprint(self) -> str:
        return digest(self.description)

    @property
    def name(self) -> str:
        """Its folder, relative to the work directory."""
        return f"{self.stage}/{self.fingerprint}"

    def of_shard(self, content: str) -> "Result":
        """A per-shard stage's result for the shard with this digest."""
        return replace(self, inputs={**self.inputs, "shard": content})

    def changes_since(self, earlier: Mapping[str, Any]) -> list[str]:
        """In words, how this differs from an earlier `description` of the same stage."""
        before, now = earlier["settings"], json.loads(json.dumps(dict(self.settings)))
        changed = [
            f"{name.replace('_', '-')} changed from {_shown(before.get(name))} to {_shown(value)}"
            for name, value in now.items()
            if before.get(name) != value
        ]
        inputs = [
            f"the {name} changed"
            for name, value in self.inputs.items()
            if earlier["inputs"].get(name) != value
        ]
        return changed or inputs


def _shown(value: Any) -> str:
    return "auto" if value is None else str(value)
