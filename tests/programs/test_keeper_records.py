"""What a release has left in a keeper, later ones read."""

import fcntl
import os
import socket
import struct
import threading
from pathlib import Path

import pytest
from keeper_host import make_host, protected
from programs import MIB, eventually, lock_byte, packet_socket

FORMAT_1 = Path(__file__).with_name("record_format_1.bin")
FORMAT_2 = Path(__file__).with_name("record_format_2.bin")
FORMAT_3 = Path(__file__).with_name("record_format_3.bin")
FORMAT_4 = Path(__file__).with_name("record_format_4.bin")


@pytest.fixture
def host(short_path):
    yield from make_host(short_path, "cpu")


def file_with(data):
    file = os.memfd_create("test", os.MFD_ALLOW_SEALING)
    os.write(file, data)
    fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW)
    return file


def shelve(host, name, *files, kind="7 default"):
    with packet_socket(host.path) as ask:
        assert [ask("hello 1"), ask("add", files), ask(f"put {kind}{name}")] == ["ok"] * 3
    for file in files:
        os.close(file)


FILES = [("unet/config.json", 40, 5)]


@pytest.mark.parametrize(
    ("record", "files"),
    [(FORMAT_1, []), (FORMAT_2, FILES), (FORMAT_3, FILES), (FORMAT_4, FILES)],
    ids=["1", "2", "3", "4"],
)
def test_a_record_of_each_format_opens_whole(host, record, files):
    """From format 3 on it is locked, and has only a host copy, which is as its block was."""
    shelve(host, "old", file_with(record.read_bytes()), file_with(bytes(range(256)) * 8192))
    stub = host.start()
    [opened] = stub.Open(name="old")
    assert (opened.bundle.version, opened.bundle.published_unix_ms) == (1234567, 1700000000000)
    assert (opened.bundle.source_path, opened.bundle.moved) == ("a/path", True)
    assert (opened.bundle.locked, opened.bundle.wakes) == (record in (FORMAT_3, FORMAT_4),) * 2
    assert opened.bundle.follows == (record == FORMAT_4)
    assert dict(opened.metadata) == {"key": "value"}
    assert stub.read(opened.buffers[0].handle) == bytes(range(16, 64))
    [tensor] = opened.tensors
    layout = tensor.layout
    assert (tensor.name, layout.dtype, layout.offset_bytes) == ("w", 12, 8)
    assert (list(layout.shape), list(layout.strides)) == ([2, 3], [3, -1])
    assert [(file.path, file.offset_bytes, file.size_bytes) for file in opened.files] == files


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda record: record[:8] + b"\x63" + record[9:], "format 99"),
        (lambda record: record[:-1], "wrong length"),
        (lambda record: record[:-8] + (48).to_bytes(8, "little"), "damaged"),
        (lambda record: record[:31] + b"\x01" + record[32:], "clock's range"),
        (lambda record: record, "lists 1 blocks"),
    ],
)
def test_a_record_that_cannot_be_read_stays_in_the_keeper(host, change, cause):
    shelve(host, "odd", file_with(change(FORMAT_1.read_bytes())))
    for _ in range(2):
        [stranded] = host.start().GetUsage().stranded_bundles
        assert cause in stranded.cause


def relay_as_the_first_keeper(listener, path):
    """Passes a daemon's requests on to a keeper, and spoils those that the first one lacked."""
    with listener.accept()[0] as daemon, socket.socket(socket.AF_UNIX, listener.type) as keeper:
        keeper.connect(str(path))
        while (request := socket.recv_fds(daemon, 65536, 253))[0]:
            text, files = request[:2]
            is_new = text.startswith((b"capacity", b"commit"))
            socket.send_fds(keeper, [b"unknown" if is_new else text], files)
            reply, returned = socket.recv_fds(keeper, 65536, 253)[:2]
            socket.send_fds(daemon, [reply], returned)
            for file in files + returned:
                os.close(file)


def test_a_keeper_of_the_first_release_serves_a_new_daemon(host):
    shelve(host, "old", file_with(FORMAT_1.read_bytes()), file_with(bytes(2 * MIB)))
    keeper, host.path = host.path, host.directory / "relay"
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(host.path))
        listener.listen()
        threading.Thread(
            target=relay_as_the_first_keeper, args=(listener, keeper), daemon=True
        ).start()
        stub = host.start()
        tensors = [{"name": "t", "handle": stub.upload(b"x"), "layout": {"dtype": "DTYPE_U8"}}]
        stub.Publish([{"header": {"name": "new", "tensor_count": 1}, "tensors": tensors}])
        assert protected(stub)
        host.path = keeper
        assert [bundle.name for bundle in host.start().List().bundles] == ["new", "old"]


def test_an_unfinished_record_is_dropped(host):
    shelve(host, "x", file_with(b"old"))
    with packet_socket(host.path) as ask:
        assert [ask("hello 1"), ask("add", [0, 1, 2])] == ["ok", "ok"]
    with packet_socket(host.path) as ask:
        assert ask("hello 1") == "ok"
        assert ask("put 7 defaultx").startswith("error")
        assert ask("next ") == "ok 1 7 defaultx"


def test_a_log_of_mappings_of_format_1_opens_whole(host):
    shelve(host, "old", file_with(FORMAT_1.read_bytes()), file_with(bytes(2 * MIB)))
    stub = host.start()
    uuid = stub.ListDevices().devices[0].uuid.encode()
    host.daemon.kill()

    def entry(lock, block, offset, size, label):
        numbers = (lock, lock, 1_700_000_000_000_000, block, 2 * MIB, offset, size, 0, 0)
        return struct.pack("<9Q184s256s", *numbers, uuid, label)

    entries = entry(5, 77, 256, 1000, b"alive") + entry(6, 78, 0, 2000, b"dead")
    locks = file_with(b"")
    with Path(f"/proc/self/fd/{locks}").open() as worker:
        lock_byte(worker, 5)
        shelve(host, "default", file_with(entries), locks, kind="mappings-1 00000000000000ab ")
        stub = host.start()
        [holder] = [lease for lease in stub.ListLeases().leases if lease.ended]
        assert (holder.label, holder.opened_unix_ms) == ("alive", 1_700_000_000_000)
        assert dict(holder.mapped_bytes) == {"cpu:0": 1000}
        assert stub.GetUsage().total.reserved_bytes == 4 * MIB
    assert eventually(lambda: stub.GetUsage().total.reserved_bytes == 2 * MIB)


def test_a_follower_converges_after_the_clock_was_set_back(host):
    future = 1 << 62
    record = FORMAT_1.read_bytes()
    record = record[:16] + future.to_bytes(8, "little") + record[24:]
    shelve(host, "x", file_with(record), file_with(bytes(2 * MIB)))
    stub = host.start()
    followed = stub.publish("x", b"later").version
    assert followed > future
    stub.Unpublish(name="x")

    stub = host.start()
    current = stub.publish("x", b"current").version
    assert stub.WaitForVersion(name="x", after_version=followed).bundle.version == current < future
