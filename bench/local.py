"""Measures the Python client against its peers, on a GPU. Needs PyTorch."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import numpy as np
import torch
from harness import GIB, MIB, Bytes, gpu_daemon, median_seconds, random_bytes, report, verify

import gpumemd
from gpumemd._protocol import message, parse

SIZE = 4 * GIB


def rate(size: int, work: Callable[[], object], runs: int = 3) -> float:
    return size / median_seconds(work, runs) / 1e9


def verify_and_clear(buffer: gpumemd.Buffer, expected: torch.Tensor, what: str) -> None:
    with buffer.map() as mapping:
        verify(torch.equal(torch.from_dlpack(mapping), expected), what)
    buffer.memset(0, wait=True)


def plain_upload_rate(address: str, handle: str, data: Bytes) -> float:
    """As a program with generated stubs would do it: one stream, default settings."""
    with grpc.insecure_channel(address) as channel:

        def call(method: str, request: Any, metadata: Any = None) -> Any:
            stub: Any = channel.unary_unary(f"/gpumemd.v1.DaemonService/{method}")
            return parse(f"{method}Response", stub(request.SerializeToString(), metadata=metadata))

        lease = (("gpumemd-lease", call("OpenLease", message("OpenLeaseRequest")).token),)
        own = call("Retain", message("RetainRequest", handle=handle), lease).buffer.handle

        def requests() -> Iterator[bytes]:
            header = {"handle": own, "size_bytes": data.size}
            yield message("UploadRequest", header=header).SerializeToString()
            for start in range(0, data.size, MIB):
                part = data[start : start + MIB].tobytes()
                yield message("UploadRequest", data=part).SerializeToString()

        upload: Any = channel.stream_unary("/gpumemd.v1.DaemonService/Upload")
        return rate(data.size, lambda: upload(requests(), metadata=lease), runs=1)


def local_transfers(buffer: gpumemd.Buffer, data: Bytes, expected: torch.Tensor) -> None:
    source, out = torch.from_numpy(data), np.empty_like(data)
    theirs = rate(SIZE, lambda: source.to("cuda"))
    report("Upload of 4 GiB", rate(SIZE, lambda: buffer.upload(data)), "GB/s", "PyTorch", theirs)
    theirs = rate(SIZE, lambda: torch.from_numpy(out).copy_(expected))
    torch.from_numpy(out).zero_()
    ours = rate(SIZE, lambda: buffer.download(out=out))
    report("Download of 4 GiB", ours, "GB/s", "PyTorch", theirs)
    verify(torch.equal(torch.from_numpy(out), source), "download")
    verify_and_clear(buffer, expected, "upload")


def smaller_uploads(buffer: gpumemd.Buffer, data: Bytes) -> None:
    def compare(part: Bytes) -> None:
        ours = median_seconds(lambda: buffer.upload(part), 21)
        theirs = median_seconds(lambda: torch.from_numpy(part).to("cuda"), 21)
        report(f"Upload of {part.size >> 10} KiB", ours * 1e6, "us", "PyTorch", theirs * 1e6)
        verify(buffer.download(size=part.size) == part.tobytes(), "a smaller upload")

    for size in (4 << 10, 256 << 10, 4 * MIB, 64 * MIB):
        compare(data[size : 2 * size])


def pinned_transfers(client: gpumemd.Client, data: Bytes) -> None:
    with client.allocate_pinned(GIB) as pinned, client.allocate(GIB) as buffer:
        pinned.array[:] = data[:GIB]
        report("Upload of 1 GiB, pinned", rate(GIB, lambda: buffer.upload(pinned)), "GB/s")
        pinned.memset(0, wait=True)
        report("Download of 1 GiB, pinned", rate(GIB, lambda: buffer.download(out=pinned)), "GB/s")
        verify(np.array_equal(pinned.array, data[:GIB]), "a pinned transfer")


def remote_upload(
    address: str, buffer: gpumemd.Buffer, data: Bytes, expected: torch.Tensor
) -> None:
    buffer.memset(0, wait=True)
    with gpumemd.connect(address) as remote, remote.retain(buffer.handle) as same:
        ours = rate(SIZE, lambda: same.upload(data))
    verify_and_clear(buffer, expected, "upload over TCP")
    theirs = plain_upload_rate(address, buffer.handle, data)
    verify_and_clear(buffer, expected, "the plain upload")
    report("Upload of 4 GiB over TCP", ours, "GB/s", "plain grpcio", theirs)


def mapping_seconds(client: gpumemd.Client) -> float:
    """Of a buffer that was never mapped before."""
    with client.allocate(8 * GIB) as buffer:
        buffer.memset(0x5A, wait=True)
        start = time.perf_counter()
        with buffer.map() as mapping:
            seconds = time.perf_counter() - start
            verify(torch.from_dlpack(mapping)[-1].item() == 0x5A, "a mapping")
    return seconds


def main() -> None:
    with ThreadPoolExecutor() as pool:
        data = np.concatenate(list(pool.map(random_bytes, [SIZE // 16] * 16)))
    expected = torch.from_numpy(data).to("cuda")
    with gpu_daemon() as daemon, gpumemd.connect(daemon.unix) as client:
        buffer = client.allocate(SIZE)
        local_transfers(buffer, data, expected)
        smaller_uploads(buffer, data)
        pinned_transfers(client, data)
        remote_upload(daemon.tcp, buffer, data, expected)
        seconds = statistics.median(mapping_seconds(client) for _ in range(9))
        report("Mapping of 8 GiB", seconds * 1e3, "ms")


if __name__ == "__main__":
    main()
