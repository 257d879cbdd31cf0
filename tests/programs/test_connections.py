"""Connections to the Unix sockets that say nothing useful cost little, and not for long."""

import contextlib
import socket

import pytest
from programs import Daemon, Stub, count_of, eventually

SOCKETS = {"socket": socket.SOCK_STREAM, "socket.fd": socket.SOCK_SEQPACKET}


@pytest.fixture
def cramped(short_path):
    flags = ["--backend=cpu", f"--listen=unix:{short_path}/socket"]
    with Daemon(*flags, wrapper=["prlimit", "--nofile=512"]) as daemon:
        yield daemon
        assert daemon.stop() == 0


@pytest.fixture
def connect(short_path, cramped):
    with contextlib.ExitStack() as connections:

        def connect(name, greeting):
            connection = connections.enter_context(socket.socket(socket.AF_UNIX, SOCKETS[name]))
            connection.connect(str(short_path / name))
            connection.settimeout(60)
            if greeting:
                with contextlib.suppress(ConnectionError):
                    connection.send(greeting)
            return connection

        yield connect


@pytest.mark.parametrize("greeting", [b"", b"map nonsense"])
def test_a_flood_on_the_descriptor_socket_takes_few_threads(cramped, connect, greeting):
    stub = Stub(cramped.addresses[0], timeout=10).lease()
    threads = count_of(cramped.process.pid, "task")
    for _ in range(600):
        connect("socket.fd", greeting)
    assert eventually(lambda: count_of(cramped.process.pid, "task") < threads + 100, 15)
    with stub.mapping(stub.upload(b"served")) as blocks:
        assert len(blocks) == 1


def test_a_flood_on_the_grpc_socket_shuts_nobody_out(cramped, connect):
    for _ in range(600):
        connect("socket", b"")
    stub = Stub(cramped.addresses[0], timeout=10).lease()
    assert stub.read(stub.upload(b"served")) == b"served"


def test_they_expire_but_one_with_a_mapping_does_not(cramped, connect):
    stub = Stub(cramped.addresses[0]).lease(ttl_ms=120_000)
    with stub.mapping(stub.allocate(1)):
        greetings = {"socket": b"PRI", "socket.fd": b"map nonsense"}
        idle = [connect(name, text) for name in SOCKETS for text in (b"", greetings[name])]
        for connection in idle:
            with contextlib.suppress(ConnectionResetError):
                while connection.recv(4096):  # Fails after its timeout.
                    pass
        assert dict(stub.ListLeases().leases[0].mapped_bytes) == {"cpu:0": 1}
