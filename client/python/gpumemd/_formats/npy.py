"""The header of a .npy file. NumPy's public readers do not cover version 3."""

from __future__ import annotations

import ast
import dataclasses
import re
import warnings

from .._errors import BadFileError
from .._layout import Dtype, Layout
from .file import File, Header, stored_layout

MAGIC = b"\x93NUMPY"

_LENGTH_BYTES = {(1, 0): 2, (2, 0): 4, (3, 0): 4}
_MAX_HEADER_BYTES = 1 << 20
_DTYPES = {"b1": Dtype.BOOL} | {
    f"{dtype.name[0].lower()}{dtype.bits // 8}": dtype
    for dtype in Dtype
    if re.fullmatch(r"[UIFC](8|16|32|64|128)", dtype.name)
}


def read_header(file: File) -> Header:
    major, minor = file.read(len(MAGIC), 2)
    if (major, minor) not in _LENGTH_BYTES:
        raise BadFileError(f"it is a .npy file of the unknown version {major}.{minor}")
    start, width = len(MAGIC) + 2, _LENGTH_BYTES[major, minor]
    length = int.from_bytes(file.read(start, width), "little")
    if length > _MAX_HEADER_BYTES:
        raise BadFileError(f"its header of {length} bytes exceeds {_MAX_HEADER_BYTES}")
    match _parse(file.read(start + width, length)):
        case {"descr": list()}:
            raise BadFileError("structured arrays cannot be loaded")
        case {
            "descr": str(descr),
            "fortran_order": bool(fortran),
            "shape": tuple(shape),
            **rest,
        } if not rest:
            layout = stored_layout(_dtype(descr), shape, start + width + length)
        case _:
            raise BadFileError("its header must give descr, fortran_order and shape, and no more")
    file.expect_end(layout.offset + layout.nbytes)
    if fortran:
        strides = Layout.make(layout.dtype, layout.shape[::-1]).strides[::-1]
        layout = dataclasses.replace(layout, strides=strides)
    word_bytes = layout.dtype.bits // (16 if descr.startswith(">c") else 8)
    return Header({"data": layout}, swap_bytes=word_bytes if descr.startswith(">") else 1)


def _parse(encoded: bytes) -> object:
    text = re.sub(r"(?<=[0-9])L\b", "", encoded.decode("latin-1"))  # Python 2's long integers.
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.literal_eval(text.strip())
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        raise BadFileError("its header is not a Python literal") from None


def _dtype(descr: str) -> Dtype:
    code = re.sub(r"^[<>|=]", "", descr)
    if code.startswith("O"):
        raise BadFileError("object arrays are pickles, which can run code and never load")
    if code not in _DTYPES:
        raise BadFileError(
            f"its dtype {descr!r} is not a bool, or an integer, float or complex of up to 64 bits"
        )
    return _DTYPES[code]
