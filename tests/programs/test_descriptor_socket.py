"""Exports to wanted places over the descriptor socket, with no library."""

import os

import pytest
from programs import MIB, Stub


@pytest.fixture
def local(cpu_daemon):
    stub = Stub(cpu_daemon.unix).lease()
    with stub.channel:
        yield stub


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
