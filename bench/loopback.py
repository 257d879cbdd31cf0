"""The ceiling for transfers over TCP: bare sockets between two arrays, with no framing."""

from __future__ import annotations

import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from harness import Bytes, gb_per_s, same, verify

CONNECTIONS = 12


def measure(data: Bytes) -> float:
    """GB/s. Each end is one system call, so Python is not in the way."""
    back = np.zeros_like(data)
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        contextlib.ExitStack() as stack,
        ThreadPoolExecutor(2 * CONNECTIONS) as pool,
    ):
        links = []
        parts = (np.array_split(array, CONNECTIONS) for array in (data, back))
        for sent, received in zip(*parts, strict=True):
            sender = stack.enter_context(socket.create_connection(listener.getsockname()))
            links.append((sender, sent.data, stack.enter_context(listener.accept()[0]), received))

        def transfer() -> None:
            ends = []
            for sender, sent, receiver, received in links:
                ends.append(pool.submit(sender.sendall, sent))
                ends.append(pool.submit(receive, receiver, received.data))
            for end in ends:
                end.result()

        rate = gb_per_s(len(data), transfer)
    verify(same(back, data), "bare TCP")
    return rate


def receive(link: socket.socket, into: memoryview) -> None:
    while into:
        into = into[link.recv_into(into, 0, socket.MSG_WAITALL) :]
