"""One exception for each reason of the protocol: BusyError for BUSY, and so on."""

import builtins
import re
from collections.abc import Iterable


class Error(Exception):
    """The base of all that gpumemd raises. The message gives the values involved."""

    reason: str = "UNKNOWN"
    """The cause as the protocol spells it. A newer daemon may give one that has no subclass."""

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__ and "reason" not in vars(cls):
            words = re.findall("[A-Z][a-z]+", cls.__name__)[:-1]
            cls.reason = "_".join(words).upper()


class InvalidArgumentError(Error, ValueError):
    """The request is malformed."""


class OutOfRangeError(Error, ValueError):
    """An offset or size leaves its buffer."""


class OutOfMemoryError(Error):
    """The device, the daemon's limit for it or the tenant's quota is exhausted."""


class PinningRefusedError(Error):
    """The driver would not page-lock host memory."""


class LimitExceededError(Error):
    """One of `DaemonInfo.limits` would be passed."""


class UnknownDeviceError(Error, LookupError):
    """The daemon has no such device, or this process cannot see it."""


class UnknownHandleError(Error, LookupError):
    """A buffer, mapping, stream, event or plan was released or never existed."""


class UnknownBundleError(Error, LookupError):
    """Nothing is published under the name, or an open version was lost in a restart."""


class OtherDaemonError(Error):
    """An object is from another daemon, or from before a restart; see `Client.reconnect`."""


class OtherLeaseError(Error):
    """An object belongs to another client; `Client.retain` makes one's own."""


class LeaseEndedError(Error):
    """The client was closed, or was out of reach for longer than its TTL."""


class ReadOnlyError(Error):
    """The handle lacks the right to write, or the storage was published."""


class BusyError(Error):
    """A write in progress or a mapping stands in the way."""


class VersionMismatchError(Error):
    """A bundle's version is not the expected one."""


class IncompleteUploadError(Error):
    """More or less arrived than was declared."""


class CancelledError(Error):
    """The call was stopped before it finished."""


class DeviceError(Error):
    """The device refused or failed one operation."""

    reason = "DEVICE_ERROR"


class DeviceLostError(Error):
    """A device failed for good, and the daemon exits."""


class ShuttingDownError(Error):
    """The daemon was asked to stop."""


class UnreachableError(Error, ConnectionError):
    """No daemon answers at the address."""


class TimeoutError(Error, builtins.TimeoutError):
    """A call outlasted the client's timeout, or a transfer stood still for that long."""


class ForkedError(Error):
    """The client was made by the parent of this process."""


class NotLocalError(Error):
    """Mapping needs the daemon's Unix sockets."""


class UnsupportedError(Error):
    """The daemon, the driver or a library cannot do this."""


class OperatingSystemError(Error):
    """The operating system refused, here or in the daemon."""

    reason = "SYSTEM_ERROR"


class UnauthenticatedError(Error):
    """Credentials are missing or unknown, or TLS failed."""


class PermissionDeniedError(Error):
    """The credentials do not allow it, or a file is outside the model roots or unreadable."""


class UnknownFileError(Error, LookupError):
    """A file is missing, or a link to it dangles."""


class BadFileError(Error, ValueError):
    """A file is malformed, cut short, of another format, or changed while it was read."""


class LayoutMismatchError(Error):
    """A bundle cannot take the addresses of another, or does not fit a model."""


class SourceError(Error):
    """A server or another daemon did not deliver, however often the daemon tried."""

    reason = "SOURCE_FAILED"


_BY_REASON = {kind.reason: kind for kind in Error.__subclasses__()}


def error_for(reason: str, message: str) -> Error:
    """The exception for a reason that the daemon gave."""
    error = _BY_REASON.get(reason, Error)(message)
    error.reason = reason
    return error


def in_place_of(caught: Exception, error: Error) -> Error:
    """`error`, for a `contextmanager` to raise when it has caught another.

    In Python 3.12 the caught one is in a cycle with its frames, which would keep the sockets and
    buffers of every caller alive until the next collection.
    """
    caught.__traceback__ = None
    return error


def some(names: Iterable[str]) -> str:
    """Lists the first few names, for an error message."""
    every = list(names)
    rest = [f"{len(every)} in all"] if len(every) > 8 else []
    return ", ".join([*map(repr, every[:8]), *rest])
