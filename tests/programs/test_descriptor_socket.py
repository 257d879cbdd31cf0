"""Transfers over the descriptor socket, and exports to wanted places, with no library."""

import contextlib
import mmap
import os

import pytest
from programs import MIB, Stub, eventually


@pytest.fixture
def local(cpu_daemon):
    stub = Stub(cpu_daemon.unix).lease()
    with stub.channel:
        yield stub


def leased(stub, command):
    return f"{command}\ngpumemd-lease: {stub.token}"


def test_bytes_pass_through_a_slot_which_ends_with_its_connection(local):
    handle = local.upload(b"........")
    with local.descriptor_socket() as ask:
        assert ask(leased(local, "slot")) == "ok"
        with mmap.mmap(ask.descriptors[0], 8 * MIB) as slot:
            slot[10:15] = b"hello"
            assert ask(leased(local, f"copy {handle} 1 slot 10 5 -")) == "ok"
            assert ask(leased(local, f"copy slot 0 {handle} 0 8 -")) == "ok"
            assert slot[:8] == local.read(handle) == b".hello.."
        assert local.GetUsage().total.staging_bytes == 8 * MIB
    assert eventually(lambda: local.used() == 8)


def test_a_copy_is_checked_as_over_grpc(cpu_daemon, local):
    other = Stub(cpu_daemon.unix).lease()
    handle, foreign, sealed = local.allocate(8), other.allocate(8), local.allocate(8)
    local.publish_handles("sealed", t=(sealed, 8))
    with local.descriptor_socket() as ask:
        assert ask(leased(local, f"copy {handle} 0 slot 0 8 -")).startswith("error UNKNOWN_HANDLE")
        assert ask(leased(local, "slot")) == "ok"
        for request, reason in [
            (f"copy {handle} 0 slot 0 8 -", "LEASE_REQUIRED"),
            (leased(local, "slot"), "INVALID_ARGUMENT"),
            (leased(local, f"copy {handle} 0 slot 0 -8 -"), "INVALID_ARGUMENT"),
            (leased(local, f"copy {handle} 1 slot 0 8 -"), "OUT_OF_RANGE"),
            (leased(local, f"copy slot {8 * MIB - 1} {handle} 0 8 -"), "OUT_OF_RANGE"),
            (leased(local, f"copy slot 0 {foreign} 0 8 -"), "OTHER_LEASE"),
            (leased(other, f"copy {foreign} 0 slot 0 8 -"), "OTHER_LEASE"),
            (leased(local, f"copy {sealed} 0 slot 0 8 -"), "READ_ONLY"),
        ]:
            assert ask(request).split()[:2] == ["error", reason], request


def test_a_lease_has_only_so_many_connections_for_transfers(local):
    handle = local.allocate(8)
    request = leased(local, f"copy {handle} 0 {handle} 4 4 -")
    with contextlib.ExitStack() as stack:
        replies = [stack.enter_context(local.descriptor_socket())(request) for _ in range(65)]
    assert replies[:64] == ["ok"] * 64
    assert replies[64].startswith("error LIMIT_EXCEEDED")


def test_published_bytes_are_exported_at_the_place_that_is_wanted(local):
    handle = local.upload(b"hello")
    place = {"size_bytes": 5, "block_size_bytes": 2 * MIB, "block_offset_bytes": 4096}
    assert local.Export(handles=[handle], wanted_places=[place]).ranges[0].offset_bytes == 0
    local.publish_handles("sealed", t=(handle, 5))
    exported = local.Export(handles=[handle], wanted_places=[place])
    assert exported.ranges[0].offset_bytes == 4096
    with local.descriptor_socket() as ask:
        assert ask(f"map {exported.ticket}") == "ok"
        assert os.pread(ask.descriptors[0], 7, 4095) == b"\0hello\0"
