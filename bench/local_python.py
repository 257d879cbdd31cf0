"""The Python client against PyTorch, the C++ client and plain grpcio."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc
import harness
import numpy as np
import torch
from figures import Baseline, report
from harness import GIB, MIB, Bytes, gpu_daemon, median_seconds, size_name, verify

import gpumemd
from gpumemd._protocol import message, parse

SIZE = 4 * GIB


def rate(size: int, work: Callable[[], object]) -> float:
    return size / median_seconds(work, runs=3) / 1e9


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

        def requests(size: int) -> Iterator[bytes]:
            header = {"handle": own, "size_bytes": size}
            yield message("UploadRequest", header=header).SerializeToString()
            for start in range(0, size, MIB):
                part = data[start : start + MIB].tobytes()
                yield message("UploadRequest", data=part).SerializeToString()

        upload: Any = channel.stream_unary("/gpumemd.v1.DaemonService/Upload")
        upload(requests(256 * MIB), metadata=lease)  # Warms up, in less time than a full run.
        start = time.perf_counter()
        upload(requests(data.size), metadata=lease)
        return data.size / (time.perf_counter() - start) / 1e9


def local_upload(buffer: gpumemd.Buffer, data: Bytes, expected: torch.Tensor) -> None:
    theirs = rate(SIZE, lambda: torch.from_numpy(data).to("cuda"))
    ours = rate(SIZE, lambda: buffer.upload(data))
    verify_and_clear(buffer, expected, "upload")
    report("Upload 4 GiB", ours, "GB/s", Baseline("PyTorch", theirs, target=3))


def local_download(buffer: gpumemd.Buffer, data: Bytes, expected: torch.Tensor) -> None:
    out = np.empty(GIB, np.uint8)
    buffer.upload(data[:GIB])
    ours = rate(GIB, lambda: buffer.download(out=out))
    verify(torch.equal(torch.from_numpy(out).to("cuda"), expected[:GIB]), "download")
    theirs = rate(GIB, lambda: torch.from_numpy(out).copy_(expected[:GIB]))
    report("Download 1 GiB", ours, "GB/s", Baseline("PyTorch", theirs))


def beside_cpp(client: gpumemd.Client, size: int) -> None:
    """The two take turns. Each turn has new memory without huge pages, and an idle daemon."""
    source = harness.random_bytes(size)
    runs = max(3, min(21, GIB // size * 4))
    rates: dict[str, list[tuple[float, float]]] = {"upload": [], "download": []}

    def take_turns() -> None:
        time.sleep(0.3)  # The daemon frees what the last turn had.
        theirs = harness.bench(client.address, size, "transfers", runs)
        time.sleep(0.3)
        data, out = (np.frombuffer(bytearray(each), np.uint8) for each in (source.data, size))
        with client.allocate(size) as buffer:
            up = median_seconds(lambda: buffer.upload(data), runs)
            down = median_seconds(lambda: buffer.download(out=out), runs)
        verify(harness.same(data, out), "a round trip")
        for way, seconds in ("upload", up), ("download", down):
            rates[way].append((size / seconds / 1e9, harness.rate(theirs, way, size)))

    for _ in range(9):
        take_turns()
    for way, pairs in rates.items():
        python, cpp = np.median(pairs, axis=0)
        title = f"{way.capitalize()} {size_name(size)}, beside C++"
        report(title, python, "GB/s", Baseline("the C++ client", cpp, target=0.95))


def pinned_transfers(client: gpumemd.Client, data: Bytes, expected: torch.Tensor) -> None:
    with client.allocate_pinned(GIB) as pinned, client.allocate(GIB) as buffer:
        pinned.upload(data[:GIB])
        report("Upload 1 GiB, pinned", rate(GIB, lambda: buffer.upload(pinned)), "GB/s")
        pinned.memset(0, wait=True)
        report("Download 1 GiB, pinned", rate(GIB, lambda: buffer.download(out=pinned)), "GB/s")
        returned = torch.from_numpy(pinned.array).to("cuda")
        verify(torch.equal(returned, expected[:GIB]), "a pinned transfer")


def remote_upload(
    address: str, buffer: gpumemd.Buffer, data: Bytes, expected: torch.Tensor
) -> None:
    # The baseline comes first, as our upload tunes malloc for the whole process.
    theirs = plain_upload_rate(address, buffer.handle, data)
    verify_and_clear(buffer, expected, "the plain upload")
    with gpumemd.connect(address) as remote, remote.retain(buffer.handle) as same:
        ours = rate(SIZE, lambda: same.upload(data))
    verify_and_clear(buffer, expected, "upload over TCP")
    report("Upload 4 GiB over TCP", ours, "GB/s", Baseline("one grpcio stream", theirs, target=2))


def mapping_seconds(client: gpumemd.Client) -> float:
    """Of a buffer that was never mapped before."""
    with client.allocate(8 * GIB) as buffer:
        while client.usage().devices[buffer.device].cached_bytes:
            pass  # Freeing the last round's buffer would hold up the driver.
        buffer.memset(0x5A, wait=True)
        start = time.perf_counter()
        with buffer.map() as mapping:
            seconds = time.perf_counter() - start
            verify(torch.from_dlpack(mapping)[-1].item() == 0x5A, "a mapping")
    return seconds


def main() -> None:
    expected = torch.randint(256, (SIZE,), dtype=torch.uint8, device="cuda")
    data = np.empty(SIZE, np.uint8)
    torch.from_numpy(data).zero_().copy_(expected)  # Zeroing faults the pages in on all CPUs.
    with gpu_daemon() as daemon, gpumemd.connect(daemon.unix) as client:
        buffer = client.allocate(SIZE)
        local_upload(buffer, data, expected)
        local_download(buffer, data, expected)
        buffer.memset(0, wait=True)
        seconds = statistics.median(mapping_seconds(client) for _ in range(9))
        report("Map a new buffer of 8 GiB", seconds * 1e3, "ms", target=2)
        remote_upload(daemon.tcp, buffer, data, expected)
        pinned_transfers(client, data, expected)
        for size in (64 * MIB, GIB):
            beside_cpp(client, size)


if __name__ == "__main__":
    main()
