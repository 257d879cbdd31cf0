"""Publishing: uploading the caller's own data, and sending the manifest."""

import contextlib
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Literal, TypeAlias

import numpy as np

from ._buffer import Buffer, allocate
from ._connection import Connection
from ._core import INLINE_BYTES
from ._data import Data, Elements, identity
from ._errors import InvalidArgumentError, VersionMismatchError
from ._info import ABSENT, BundleInfo, bundle_info
from ._layout import ALIGNMENT, Dtype, Layout
from ._memory import KIB, MIB, round_up
from ._pinned import PinnedBuffer
from ._protocol import Message, message, parse
from ._tensor import Tensor

Durable: TypeAlias = bool | Literal["later"]

_DURABILITIES = {
    True: "DURABILITY_UNSPECIFIED",
    "later": "DURABILITY_LATER",
    False: "DURABILITY_NONE",
}
_GATHER_BYTES = 16 * MIB  # Small arrays are uploaded together, about this much at a time.
_MESSAGE_BYTES = 256 * KIB  # A manifest's messages are sent once they have grown to this.


def publish(
    connection: Connection,
    name: str,
    values: Mapping[str, Data],
    *,
    metadata: Mapping[str, str] | None,
    expected_version: int | None,
    files: Mapping[str, Data] | None = None,
    device: str | None = None,
    copy: bool = False,
    dedicated: bool = False,
    durable: Durable = True,
) -> BundleInfo:
    """As documented by `Client.publish`."""
    if durable not in _DURABILITIES:
        raise InvalidArgumentError(f'durable must be True, False or "later", not {durable!r}')
    header = message(
        "PublishHeader",
        name=name,
        tensor_count=len(values),
        file_count=len(files or {}),
        metadata=dict(metadata or {}),
        expected_version=expected_version,
        copy=copy,
        dedicated=copy and dedicated,
        durability=_DURABILITIES[durable],
    )
    if not values:  # With values, their allocation or their handles reveal a restart.
        connection.reconnect_if_restarted()
    if not all(map(_is_resident, values.values())):  # They may show what kernels are writing.
        connection.await_own_kernels()
    parts = [message("PublishRequest", header=header)]
    with contextlib.ExitStack() as uploads:
        # The tensors are listed while this process's kernels may still be filling them. Uploading
        # the files can wait for those kernels, so it comes second.
        tensors = uploads.enter_context(_as_tensors(connection, values, device, dedicated))
        _extend_manifest(parts, "tensors", itertools.starmap(_tensor_entry, tensors.items()))
        uploaded = uploads.enter_context(_as_tensors(connection, files or {}, "cpu", dedicated))
        _extend_manifest(parts, "files", itertools.starmap(_file_entry, uploaded.items()))
        encoded = [part.SerializeToString() for part in parts]
        connection.await_own_kernels()
        connection.lease.flush_releases()  # A dropped writable mapping would cause BusyError.
        waits_for_disk = durable is True and connection.lease.info.has_state_dir
        reply = connection.lease.exchange(
            "Publish",
            lambda stub, **options: stub(iter(encoded), **options),
            timeout=math.inf if waits_for_disk else None,
        )
    return bundle_info(parse("PublishResponse", reply).bundle)


def current_version(connection: Connection, name: str) -> int:
    page = connection.call(message("ListRequest", prefix=name, page_size=1))
    return next((bundle.version for bundle in page.bundles if bundle.name == name), ABSENT)


def expect_version(connection: Connection, name: str, expected: int | None) -> None:
    """Raises now what publishing would raise after long work."""
    if expected is not None and (found := current_version(connection, name)) != expected:
        is_now, should_be = (f"at version {v}" if v else "absent" for v in (found, expected))
        raise VersionMismatchError(f"{name!r} is {is_now}, and was expected to be {should_be}")


@contextlib.contextmanager
def _as_tensors(
    connection: Connection, values: Mapping[str, Data], device: str | None, dedicated: bool
) -> Iterator[dict[str, Tensor]]:
    """Uploads the caller's own data into one buffer, which is released after the block."""
    values = dict(values)  # A mapping may make its values anew each time.
    keys = {name: identity(value) for name, value in values.items() if not _is_resident(value)}
    placed: dict[Hashable, tuple[Elements, Layout]] = {}
    size = 0
    for name, key in keys.items():
        if key not in placed:
            elements = Elements.to_read(values[name])
            layout = elements.layout(round_up(size, ALIGNMENT))
            placed[key] = elements, layout
            size = layout.offset + layout.nbytes

    tensors = {name: _as_tensor(value) for name, value in values.items() if name not in keys}
    if not placed:
        yield tensors
        return
    buffer = allocate(connection, size, device, dedicated=dedicated, for_bundle=True)
    try:
        _fill(buffer, list(placed.values()))
        tensors |= {name: Tensor._trusted(buffer, placed[key][1]) for name, key in keys.items()}
        yield {name: tensors[name] for name in values}
    finally:
        buffer._reference.drop()


def _extend_manifest(parts: list[Message], field: str, entries: Iterable[Message]) -> None:
    """Adds entries to that field of the last PublishRequest, and starts another when it is full."""
    size = parts[-1].ByteSize()
    for entry in entries:
        if size >= _MESSAGE_BYTES:
            parts.append(message("PublishRequest"))
            size = 0
        getattr(parts[-1], field).append(entry)
        size += entry.ByteSize()


def _tensor_entry(name: str, tensor: Tensor) -> Message:
    layout = {
        "dtype": tensor.dtype.value,
        "shape": tensor.shape,
        "strides": tensor.strides,
        "offset_bytes": tensor.offset,
    }
    return message("Tensor", name=name, handle=tensor.buffer.handle, layout=layout)


def _file_entry(path: str, file: Tensor) -> Message:
    if not file.is_contiguous():
        raise InvalidArgumentError(f"the file {path!r} is not contiguous")
    handle, offset = file.buffer.handle, file.offset
    return message("File", path=path, handle=handle, offset_bytes=offset, size_bytes=file.nbytes)


def _is_resident(value: Data) -> bool:
    """A pinned buffer counts as its array: being mapped for writing, it cannot be sealed."""
    return isinstance(value, Tensor | Buffer) and not isinstance(value, PinnedBuffer)


def _as_tensor(value: Tensor | Buffer) -> Tensor:
    return value if isinstance(value, Tensor) else Tensor(value, Dtype.U8, (value.size,))


def _fill(buffer: Buffer, placed: list[tuple[Elements, Layout]]) -> None:
    run: list[tuple[Elements, Layout]] = []

    def upload_run() -> None:
        if run:
            start = run[0][1].offset
            gathered = np.zeros(run[-1][1].span.stop - start, np.uint8)
            for elements, layout in run:
                gathered[layout.offset - start :][: layout.nbytes] = elements.packed()
            buffer.upload(gathered, offset=start)
            run.clear()

    for elements, layout in placed:
        if layout.nbytes > INLINE_BYTES:
            upload_run()
            buffer.upload(elements, offset=layout.offset)
        else:
            run.append((elements, layout))
            if layout.offset - run[0][1].offset >= _GATHER_BYTES:
                upload_run()
    upload_run()
