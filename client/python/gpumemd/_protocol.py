"""The protocol's messages.

Generated modules tie a package to one range of protobuf releases, and collide with stubs that a
program generates itself. Descriptors loaded into a private pool do neither.
"""

from pathlib import Path
from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from . import _core
from ._errors import InvalidArgumentError

Message: TypeAlias = Any


def _load_files() -> list[Any]:
    encoded = Path(_core.__file__).with_name("protocol.binpb").read_bytes()
    files = descriptor_pb2.FileDescriptorSet.FromString(encoded).file
    for file in files:
        POOL.AddSerializedFile(file.SerializeToString())
    return [POOL.FindFileByName(file.name) for file in files]


POOL: Any = descriptor_pool.DescriptorPool()
# All are made now and kept: protobuf 4 crashes on a field whose class has been collected.
_CLASSES: dict[str, Any] = {
    name: message_factory.GetMessageClass(descriptor)
    for file in _load_files()
    for name, descriptor in file.message_types_by_name.items()
}
SERVICE = POOL.FindServiceByName("gpumemd.v1.DaemonService")


def message(kind: str, /, **fields: object) -> Message:
    """Makes a message. A field given as None stays unset."""
    try:
        return _CLASSES[kind](**fields)
    except ValueError as error:
        raise InvalidArgumentError(f"cannot make a {kind}: {error}") from None


def parse(kind: str, encoded: bytes) -> Message:
    return _CLASSES[kind].FromString(encoded)


def method_of(request: Message) -> str:
    """Every request is named for its method."""
    return str(request.DESCRIPTOR.name).removesuffix("Request")


def payload_prefix(field: int, size: int) -> bytes:
    """What precedes `size` bytes of a `bytes` field on the wire: its tag and its length."""
    prefix = bytearray([field << 3 | 2])
    while size >= 0x80:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    prefix.append(size)
    return bytes(prefix)


def download_payload(encoded: bytes) -> memoryview:
    """The data of a DownloadResponse, uncopied if the message holds nothing else."""
    for start in range(2, 6):
        if len(encoded) >= start and encoded[:start] == payload_prefix(1, len(encoded) - start):
            return memoryview(encoded)[start:]
    return memoryview(parse("DownloadResponse", encoded).data)
