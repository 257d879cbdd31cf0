"""The peer for transfers over TCP: Arrow Flight, with 8 connections and 1 MiB messages.

Run as a program, this is the server; with `gpu` it keeps the data in GPU memory through CuPy.
Otherwise it discards what is put, and serves gets from host memory.
"""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
from harness import MIB, Bytes, gb_per_s, same, verify
from pyarrow import flight

CONNECTIONS = 8
SCHEMA = pa.schema([("bytes", pa.uint8())])


def as_batch(data: Bytes) -> Any:
    array = pa.Array.from_buffers(pa.uint8(), len(data), [None, pa.py_buffer(data)])
    return pa.record_batch([array], schema=SCHEMA)


def pieces(reader: Any) -> Iterator[Bytes]:
    for chunk in reader:
        yield chunk.data.column(0).to_numpy()


class Server(flight.FlightServerBase):  # type: ignore[misc]
    """A put or get names its range as "OFFSET SIZE"; a put with a third word is always kept."""

    def __init__(self, size: int, gpu: bool) -> None:
        super().__init__("grpc://127.0.0.1:0")
        self.cupy = __import__("cupy") if gpu else None
        self.store = (self.cupy or np).empty(size, np.uint8)

    def do_put(self, _context: Any, descriptor: Any, reader: Any, _writer: Any) -> None:
        offset, _, *keep = map(int, descriptor.command.split())
        stream = self.cupy and self.cupy.cuda.Stream(non_blocking=True)
        for piece in pieces(reader):
            if stream:
                self.store[offset : offset + len(piece)].set(piece, stream)
            elif keep:
                self.store[offset : offset + len(piece)] = piece
            offset += len(piece)
        if stream:
            stream.synchronize()

    def do_get(self, _context: Any, ticket: Any) -> Any:
        offset, size = map(int, ticket.ticket.split())
        parts = [self.store[start : start + MIB] for start in range(offset, offset + size, MIB)]
        if self.cupy:
            stream = self.cupy.cuda.Stream(non_blocking=True)
            return flight.GeneratorStream(SCHEMA, (as_batch(part.get(stream)) for part in parts))
        return flight.RecordBatchStream(pa.Table.from_batches(map(as_batch, parts)))


def measure(data: Bytes, gpu: bool) -> dict[str, float]:
    """The put and get rates in GB/s. A get fills one array, as gpumemd's download does."""
    command = [sys.executable, __file__, str(len(data)), "gpu" if gpu else "host"]
    share = len(data) // CONNECTIONS
    back = np.zeros_like(data)
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server,
        ThreadPoolExecutor(CONNECTIONS) as pool,
    ):
        assert server.stdout is not None
        location = f"grpc://127.0.0.1:{int(server.stdout.readline())}"
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        clients = [flight.connect(location, generic_options=options) for _ in range(CONNECTIONS)]
        starts = range(0, len(data), share)
        batches = [[as_batch(data[i : i + MIB]) for i in range(s, s + share, MIB)] for s in starts]

        def put(index: int, keep: str = "") -> None:
            descriptor = flight.FlightDescriptor.for_command(f"{starts[index]} {share} {keep}")
            writer, _ = clients[index].do_put(descriptor, SCHEMA)
            with writer:
                for batch in batches[index]:
                    writer.write_batch(batch)

        def get(index: int) -> None:
            offset = starts[index]
            for piece in pieces(clients[index].do_get(flight.Ticket(f"{offset} {share}"))):
                back[offset : offset + len(piece)] = piece
                offset += len(piece)

        put_rate = gb_per_s(len(data), lambda: list(pool.map(put, range(CONNECTIONS))))
        list(pool.map(lambda index: put(index, "1"), range(CONNECTIONS)))
        get_rate = gb_per_s(len(data), lambda: list(pool.map(get, range(CONNECTIONS))))
    verify(same(back, data), "Arrow Flight")
    return {"upload": put_rate, "download": get_rate}


if __name__ == "__main__":
    with Server(int(sys.argv[1]), sys.argv[2] == "gpu") as running:
        print(running.port, flush=True)
        sys.stdin.read()
