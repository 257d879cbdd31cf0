"""What a daemon reports. proto/gpumemd/v1 documents each field of the same name."""

import dataclasses
import enum
import functools
from collections.abc import Mapping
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
    manifest_bytes: int
    leases: int
    bundles: int
    calls_in_flight: int
    handles: int
    streams: int
    events: int
    plans: int
    claims: int
    exports: int
    plan_shards: int
    bookkeeping_bytes: int


class Role(enum.IntEnum):
    """What credentials allow. Each may do all that those before it may."""

    READ_ONLY = 1
    READ_WRITE = 2
    ADMIN = 3


@dataclass(frozen=True, kw_only=True)
class DaemonInfo:
    """A daemon's release, identity, backend and limits, and whom it takes the client for."""

    version: str
    instance: str
    backend: str
    backend_reason: str
    limits: Limits
    tenant: str
    role: Role
    may_map: bool
    model_roots: list[str]
    has_state_dir: bool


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
    pins_shared_memory: bool
    driver: str
    driver_uuid: str
    vulkan_memory_type: int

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
class TenantUsage(MemoryUsage):
    """The use of one tenant. The inherited fields are totals over its devices."""

    devices: dict[str, DeviceUsage]
    leases: int
    bundles: int
    bundle_bytes: int
    transferred_bytes: dict[str, int]
    host_bytes: int
    disk_bytes: int
    disk_limit_bytes: int
    hits: int
    evictions: int
    wakes: int
    wake_us: int


class KeeperState(enum.Enum):
    """Whether published bundles would outlive the daemon."""

    NONE = 1
    ATTACHED = 2
    AWAY = 3


@dataclass(frozen=True, kw_only=True)
class StrandedBundle:
    """A bundle in the keeper or the state folder that this daemon cannot open."""

    tenant: str
    name: str
    cause: str


@dataclass(frozen=True, kw_only=True)
class Usage(MemoryUsage):
    """The use of a daemon, in which only an admin sees other tenants.

    The inherited fields are totals over its devices.
    """

    devices: dict[str, DeviceUsage]
    tenants: dict[str, TenantUsage]
    leases: int
    handles: int
    bundles: int
    keeper: KeeperState
    unkept_bundles: int
    stranded_bundles: list[StrandedBundle]


@dataclass(frozen=True, kw_only=True)
class BufferInfo:
    """What a handle refers to."""

    handle: str = field(repr=False)
    device: str
    size_bytes: int
    read_only: bool
    pinned: bool


class Tier(enum.Enum):
    """The highest place that has a bundle's bytes."""

    DEVICE = 1
    HOST = 2
    DISK = 3
    SOURCE = 4


@dataclass(frozen=True, kw_only=True)
class BundleInfo:
    """One version of a published name."""

    name: str
    version: int
    tensor_count: int
    resident_bytes: dict[str, int]
    published: datetime
    holder_count: int = field(compare=False)
    """Counted only by `Client.list` and `Client.describe_bundle`."""
    source_path: str
    moved: bool
    kept: bool = field(compare=False)
    tier: Tier
    device_bytes: dict[str, int]
    """What `resident_bytes` is while it is resident."""
    host_bytes: int = field(compare=False)
    disk_bytes: int = field(compare=False)
    locked: bool = field(compare=False)
    durable: bool = field(compare=False)
    last_used: datetime = field(compare=False)
    hits: int = field(compare=False)
    evictions: int = field(compare=False)
    wakes: int = field(compare=False)
    wake_us: int = field(compare=False)
    follows: bool = field(compare=False)
    """Whether the name tracks the bundle at `source_path`."""


@dataclass(frozen=True, kw_only=True)
class LoadResult:
    """What `Client.load` did."""

    bundle: BundleInfo
    reused: bool
    """Nothing was read, as the current version is what was asked for."""


@dataclass(frozen=True, kw_only=True)
class UnpublishResult:
    """What `Client.unpublish` did."""

    keeper_updated: bool
    """A keeper has let go of the name. If one is away and the daemon ends first, it may return."""


@dataclass(frozen=True, kw_only=True)
class LeaseInfo:
    """A client of the daemon, and the memory that it holds."""

    id: int
    tenant: str
    label: str
    peer: str
    opened: datetime
    handles: int
    held_bytes: dict[str, int]
    mapped_bytes: dict[str, int]
    ended: bool


@dataclass(frozen=True, kw_only=True)
class BundleDescription:
    """The current version of a name, and who holds it."""

    bundle: BundleInfo
    holders: list[LeaseInfo]
    metadata: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class CopyPlanInfo:
    """Where a copy plan runs, and what it needs there."""

    devices: list[str]
    """The distinct devices of all shards, in the order in which `run` takes their streams."""
    workspace_bytes: dict[str, int]
    """What the daemon sets aside while the plan runs, by device."""
    host_workspace_bytes: int
    """The same, in pinned host memory."""


@dataclass(frozen=True, kw_only=True)
class TransferPath:
    """The way that a client's large uploads and downloads take."""

    kind: Literal["shared_memory", "grpc"]
    cause: str
    """Why, for people."""


def from_message(kind: type[_T], source: Message, /, **given: object) -> _T:
    """Makes a dataclass. The fields that are not given come from those of the same name."""
    record: Any = kind
    names = (name for name in _field_names(record) if name not in given)
    return kind(**{name: _plain(getattr(source, name)) for name in names}, **given)


def daemon_info(reply: Message) -> DaemonInfo:
    # An unknown role promises no more than the least.
    role = next((role for role in Role if role == reply.role), Role.READ_ONLY)
    limits = from_message(Limits, reply.limits)
    return from_message(DaemonInfo, reply, limits=limits, role=role)


def usage(reply: Message) -> Usage:
    def memory(source: Message) -> dict[str, int]:
        return dataclasses.asdict(from_message(MemoryUsage, source))

    def devices(source: Message) -> dict[str, DeviceUsage]:
        return {d.device: from_message(DeviceUsage, d, **memory(d.memory)) for d in source.devices}

    tenants = {
        t.tenant: from_message(TenantUsage, t, devices=devices(t), **memory(t.memory))
        for t in reply.tenants
    }
    return from_message(
        Usage,
        reply,
        devices=devices(reply),
        tenants=tenants,
        keeper=next((s for s in KeeperState if s.value == reply.keeper), KeeperState.NONE),
        stranded_bundles=[
            from_message(StrandedBundle, bundle) for bundle in reply.stranded_bundles
        ],
        **memory(reply.total),
    )


def bundle_info(source: Message) -> BundleInfo:
    return from_message(
        BundleInfo,
        source,
        published=_time(source.published_unix_ms),
        last_used=_time(source.last_used_unix_ms),
        tier=next((tier for tier in Tier if tier.value == source.tier), Tier.DEVICE),
    )


def lease_info(source: Message) -> LeaseInfo:
    return from_message(LeaseInfo, source, opened=_time(source.opened_unix_ms))


def bundle_description(reply: Message) -> BundleDescription:
    holders = [lease_info(holder) for holder in reply.holders]
    return BundleDescription(
        bundle=bundle_info(reply.bundle), holders=holders, metadata=dict(reply.metadata)
    )


@functools.cache
def _field_names(record: Any) -> list[str]:
    return [entry.name for entry in dataclasses.fields(record)]


def _plain(value: Any) -> object:
    """Protobuf's maps and repeated fields are views that keep their whole message alive."""
    if isinstance(value, str | int):
        return value
    return dict(value) if isinstance(value, Mapping) else list(value)


def _time(unix_ms: int) -> datetime:
    return datetime.fromtimestamp(unix_ms / 1000, timezone.utc)
