"""What a daemon reports. proto/gpumemd/v1 documents each field of the same name."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any, Final, Literal, TypeVar

from ._protocol import Message

ABSENT: Final = 0
"""As an expected version: the name must not exist."""

_T = TypeVar("_T")


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What the daemon refuses with `LimitExceededError`."""

    message_bytes: int
    batch_operations: int
    batch_download_bytes: int
    queued_operations: int
    bundle_tensors: int


@dataclass(frozen=True, kw_only=True)
class DaemonInfo:
    """A daemon's release, identity, backend and limits."""

    version: str
    instance: str
    backend: str
    backend_reason: str
    limits: Limits


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """One of a daemon's devices. What only a GPU has is zero for a CPU device."""

    id: str
    name: str
    uuid: str
    total_bytes: int
    free_bytes: int
    compute_capability_major: int
    compute_capability_minor: int
    multiprocessors: int
    warp_size: int
    threads_per_block: int
    threads_per_multiprocessor: int
    blocks_per_multiprocessor: int
    registers_per_multiprocessor: int
    shared_bytes_per_multiprocessor: int
    fp64: bool
    unified_addressing: bool
    managed_memory: bool
    tensor_cores: bool
    bf16: bool
    vmm_export: bool

    @property
    def is_cpu(self) -> bool:
        return self.id.startswith("cpu")


@dataclass(frozen=True, kw_only=True)
class MemoryUsage:
    """Live storage, the whole blocks that hold it, and parts of those."""

    used_bytes: int
    reserved_bytes: int
    exported_bytes: int
    pinned_bytes: int
    staging_bytes: int


@dataclass(frozen=True, kw_only=True)
class DeviceUsage(MemoryUsage):
    """The use of one device, and its limits."""

    cached_bytes: int
    limit_bytes: int
    pinned_limit_bytes: int


@dataclass(frozen=True, kw_only=True)
class Usage(MemoryUsage):
    """The use of a whole daemon. The inherited fields are totals over its devices."""

    devices: dict[str, DeviceUsage]
    tenants: dict[str, MemoryUsage]
    leases: int
    handles: int
    bundles: int


@dataclass(frozen=True, kw_only=True)
class BufferInfo:
    """What a handle refers to."""

    handle: str = field(repr=False)
    device: str
    size_bytes: int
    read_only: bool
    pinned: bool


@dataclass(frozen=True, kw_only=True)
class BundleInfo:
    """One version of a published name."""

    name: str
    version: int
    tensor_count: int
    resident_bytes: dict[str, int]
    published: datetime


@dataclass(frozen=True, kw_only=True)
class TransferPath:
    """The way that a client's large uploads and downloads take."""

    kind: Literal["shared_memory", "grpc"]
    reason: str
    """Why, for people."""


def from_message(kind: type[_T], source: Message, /, **given: object) -> _T:
    """Makes a dataclass. The fields that are not given come from those of the same name."""
    record: Any = kind
    names = (entry.name for entry in dataclasses.fields(record) if entry.name not in given)
    return kind(**{name: getattr(source, name) for name in names}, **given)


def daemon_info(reply: Message) -> DaemonInfo:
    return from_message(DaemonInfo, reply, limits=from_message(Limits, reply.limits))


def usage(reply: Message) -> Usage:
    def memory(source: Message) -> dict[str, int]:
        return dataclasses.asdict(from_message(MemoryUsage, source))

    devices = {d.device: from_message(DeviceUsage, d, **memory(d.memory)) for d in reply.devices}
    tenants = {t.tenant: from_message(MemoryUsage, t.memory) for t in reply.tenants}
    return from_message(Usage, reply, devices=devices, tenants=tenants, **memory(reply.total))


def bundle_info(source: Message) -> BundleInfo:
    published = datetime.fromtimestamp(source.published_unix_ms / 1000, timezone.utc)
    resident = dict(source.resident_bytes)
    return from_message(BundleInfo, source, resident_bytes=resident, published=published)
