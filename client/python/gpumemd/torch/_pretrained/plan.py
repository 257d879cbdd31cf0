"""What the first worker's loader did, for later workers to repeat without it."""

from __future__ import annotations

import dataclasses
import json

import torch
from torch import nn

from ..._bundle import Bundle
from .._guard import guard
from .._slots import state_slots
from .job import Job, Report, Tensors

_FILE = "gpumemd_plan.json"


@dataclasses.dataclass
class Plan:
    """Which tensor of a bundle fills each slot of a model. It is kept as a file of the bundle."""

    key: str
    """The key of the only job that it is valid for."""
    report: Report
    sources: dict[str, str] | None = None
    """For each loaded slot, its tensor in the bundle. None if a quantizer must deserialize them."""
    frozen: list[str] = dataclasses.field(default_factory=list)
    metadata: dict[str, str] = dataclasses.field(default_factory=dict)
    """What that quantizer needs."""

    @classmethod
    def placing(cls, key: str, report: Report, loaded: Tensors, sources: dict[str, str]) -> Plan:
        return cls(key, report, sources, [n for n, t in loaded.items() if not t.requires_grad])

    @classmethod
    def read(cls, bundle: Bundle) -> Plan:
        """Without a key if the bundle has none."""
        return cls(**json.loads(bundle.read_file(_FILE))) if _FILE in bundle.files else cls("", {})

    def as_files(self) -> dict[str, bytes]:
        return {_FILE: json.dumps(vars(self)).encode()}

    def apply(self, job: Job, tensors: Tensors) -> None:
        if self.sources is None:
            job.deserialize(dict(tensors), self.metadata)
            return
        frozen = set(self.frozen)
        for slot in [slot for slot in state_slots(job.model) if slot.name in self.sources]:
            value = torch.Tensor.detach(tensors[self.sources[slot.name]])
            if slot.key in slot.module._parameters:
                value = nn.Parameter(value, requires_grad=slot.name not in frozen)
            value._is_hf_initialized = True  # Or transformers would initialize it.
            slot.put(guard(value))
