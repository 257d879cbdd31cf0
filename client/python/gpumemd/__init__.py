"""The client of gpumemd, a daemon that owns a host's GPU memory and shares it.

Start with `connect`:

    with gpumemd.connect() as client:
        buffer = client.upload(array)
        tensor = torch.from_dlpack(buffer.map(writable=True))
"""

from ._batch import Batch, BatchResult, Planned
from ._buffer import Buffer
from ._bundle import Bundle, BundleMapping
from ._client import Client
from ._connect import check_health, connect
from ._errors import (
    BadFileError,
    BusyError,
    CancelledError,
    DeviceError,
    DeviceLostError,
    Error,
    ForkedError,
    IncompleteUploadError,
    InvalidArgumentError,
    LayoutMismatchError,
    LeaseEndedError,
    LimitExceededError,
    NotLocalError,
    OperatingSystemError,
    OtherDaemonError,
    OtherLeaseError,
    OutOfMemoryError,
    OutOfRangeError,
    PermissionDeniedError,
    PinningRefusedError,
    ReadOnlyError,
    ShuttingDownError,
    SourceError,
    TimeoutError,
    UnauthenticatedError,
    UnknownBundleError,
    UnknownDeviceError,
    UnknownFileError,
    UnknownHandleError,
    UnreachableError,
    UnsupportedError,
    VersionMismatchError,
)
from ._info import (
    ABSENT,
    BufferInfo,
    BundleDescription,
    BundleInfo,
    CopyPlanInfo,
    DaemonInfo,
    DeviceInfo,
    DeviceUsage,
    KeeperState,
    LeaseInfo,
    Limits,
    LoadResult,
    MemoryUsage,
    Role,
    StrandedBundle,
    TenantUsage,
    Tier,
    TransferPath,
    UnpublishResult,
    Usage,
)
from ._layout import Dtype
from ._mapping import Mapping
from ._pinned import PinnedBuffer
from ._plan import CopyLayout, CopyPlan, Mode
from ._stream import Event, Stream
from ._stripes import Progress
from ._tensor import ShardedTensor, Tensor
from ._vulkan import VulkanAllocation, VulkanMemory
from ._waiting import Claim

__version__ = "0.1.0"

__all__ = [
    "ABSENT",
    "BadFileError",
    "Batch",
    "BatchResult",
    "Buffer",
    "BufferInfo",
    "Bundle",
    "BundleDescription",
    "BundleInfo",
    "BundleMapping",
    "BusyError",
    "CancelledError",
    "Claim",
    "Client",
    "CopyLayout",
    "CopyPlan",
    "CopyPlanInfo",
    "DaemonInfo",
    "DeviceError",
    "DeviceInfo",
    "DeviceLostError",
    "DeviceUsage",
    "Dtype",
    "Error",
    "Event",
    "ForkedError",
    "IncompleteUploadError",
    "InvalidArgumentError",
    "KeeperState",
    "LayoutMismatchError",
    "LeaseEndedError",
    "LeaseInfo",
    "LimitExceededError",
    "Limits",
    "LoadResult",
    "Mapping",
    "MemoryUsage",
    "Mode",
    "NotLocalError",
    "OperatingSystemError",
    "OtherDaemonError",
    "OtherLeaseError",
    "OutOfMemoryError",
    "OutOfRangeError",
    "PermissionDeniedError",
    "PinnedBuffer",
    "PinningRefusedError",
    "Planned",
    "Progress",
    "ReadOnlyError",
    "Role",
    "ShardedTensor",
    "ShuttingDownError",
    "SourceError",
    "StrandedBundle",
    "Stream",
    "TenantUsage",
    "Tensor",
    "Tier",
    "TimeoutError",
    "TransferPath",
    "UnauthenticatedError",
    "UnknownBundleError",
    "UnknownDeviceError",
    "UnknownFileError",
    "UnknownHandleError",
    "UnpublishResult",
    "UnreachableError",
    "UnsupportedError",
    "Usage",
    "VersionMismatchError",
    "VulkanAllocation",
    "VulkanMemory",
    "check_health",
    "connect",
]

# Tracebacks and pickles should give the names that programs can use.
for _error in (Error, *Error.__subclasses__()):
    _error.__module__ = __name__
