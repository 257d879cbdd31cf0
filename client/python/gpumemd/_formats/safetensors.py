"""The header of a safetensors file, and the index of a sharded checkpoint."""

from __future__ import annotations

import collections
from typing import Any, NoReturn

from .._errors import BadFileError
from .._layout import Dtype, Layout
from .file import MAX_HEADER_BYTES, File, Header, counts, json_object, stored_layout

_LENGTH_BYTES = 8
_DTYPES = {dtype.name: dtype for dtype in Dtype if dtype is not Dtype.C128}


def read_header(file: File) -> Header:
    length = int.from_bytes(file.read(0, _LENGTH_BYTES), "little")
    if not 0 < length <= MAX_HEADER_BYTES:
        raise BadFileError(
            f"it is not a safetensors file: its header would have {length} bytes, "
            f"not 1 to {MAX_HEADER_BYTES}"
        )
    end = _LENGTH_BYTES + length
    file.expect_size(end)
    encoded = file.read(_LENGTH_BYTES, length)
    entries = json_object(encoded, object_pairs_hook=_object, parse_constant=_refuse)
    metadata = entries.pop("__metadata__", None)
    metadata = {} if metadata is None else _texts(metadata, "__metadata__")
    layouts = {name: _layout(name, entry, end) for name, entry in entries.items()}
    order = sorted(layouts, key=lambda name: (layouts[name].offset, layouts[name].nbytes, name))
    tensors = {name: layouts[name] for name in order}
    previous = ""
    for name, layout in tensors.items():
        if layout.offset < end:
            raise BadFileError(f"tensors {previous!r} and {name!r} overlap")
        if layout.offset > end:
            raise BadFileError(
                f"there is a hole of {layout.offset - end} bytes before tensor {name!r}"
            )
        previous, end = name, end + layout.nbytes
    file.expect_end(end)
    return Header(tensors, metadata)


def read_index(file: File) -> dict[str, set[str]]:
    """The tensors of each shard, in the order of the shards' names."""
    index = json_object(file.read_text(), object_pairs_hook=_object)
    if "weight_map" not in index:
        raise BadFileError("it is JSON, but no checkpoint's index: it has no weight_map")
    shards = collections.defaultdict(set)
    for tensor, shard in _texts(index["weight_map"], "weight_map").items():
        shards[shard].add(tensor)
    return dict(sorted(shards.items()))


def _layout(name: str, entry: object, data_offset: int) -> Layout:
    try:
        match entry:
            case {"dtype": str(dtype), "shape": shape, "data_offsets": [_, _] as offsets}:
                if dtype not in _DTYPES:
                    raise BadFileError(f"{dtype!r} is not a dtype of safetensors")
                begin, end = counts(offsets, "its data_offsets")
                layout = stored_layout(_DTYPES[dtype], shape, data_offset + begin)
                if layout.nbytes != end - begin:
                    raise BadFileError(
                        f"{dtype} {shape} takes {layout.nbytes} bytes, "
                        f"but its data_offsets span {end - begin}"
                    )
                return layout
        raise BadFileError("it needs a dtype, a shape, and data_offsets of a beginning and an end")
    except BadFileError as error:
        raise BadFileError(f"tensor {name!r}: {error}") from None


def _texts(value: object, what: str) -> dict[str, str]:
    if not isinstance(value, dict) or not all(isinstance(text, str) for text in value.values()):
        raise BadFileError(f"{what} must be an object of strings")
    return value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"{key!r} is given twice")
        (key + value if isinstance(value, str) else key).encode()  # Refuses lone surrogates.
        members[key] = value
    return members


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a number")
