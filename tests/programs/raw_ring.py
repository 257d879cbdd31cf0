"""A ring's client that checks nothing, after common/base/ring.h and ring_protocol.h."""

import contextlib
import enum
import mmap
import os
import select
import socket
import struct
import time

SLOTS = 64
SLOT_BYTES = 256
LONGEST_BODY = 32 << 10
FIRST_SLOT = 128
LONG_BODY = FIRST_SLOT + SLOTS * SLOT_BYTES
TO_DAEMON, TO_CLIENT = 0, LONG_BODY + LONGEST_BODY
PATIENCE = 30

Kind = enum.IntEnum("Kind", "CALL NEXT STAGE UPLOAD DOWNLOAD STRIPE PART REPLY ERROR")


class RingError(Exception):
    """Reads "REASON message"."""


def encode(*fields):
    def one(field):
        if isinstance(field, int):
            return struct.pack("Q", field)
        data = field.encode() if isinstance(field, str) else field
        return one(len(data)) + data

    return b"".join(map(one, fields))


def texts_of(body):
    while body:
        end = 8 + struct.unpack_from("Q", body)[0]
        yield body[8:end]
        body = body[end:]


def slot_of(queue, number):
    return queue + FIRST_SLOT + number % SLOTS * SLOT_BYTES


class Ring:
    def __init__(self, address, lease, authorization=None, request="ring 1"):
        self.authorization = authorization or ""
        self.sent = self.received = 0
        self._resources = contextlib.ExitStack()
        self.socket = self._resources.enter_context(
            socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        )
        try:
            self.socket.settimeout(PATIENCE)
            self.socket.connect(address.removeprefix("unix:") + ".fd")
            metadata = {"gpumemd-lease": lease, "authorization": authorization}
            lines = [f"{key}: {value}" for key, value in metadata.items() if value]
            self.socket.send("\n".join([request, *lines]).encode())
            self.descriptor, self.memory = self._take_memory()
        except BaseException:
            self.close()
            raise
        assert len(self.memory) == 2 * TO_CLIENT
        # A header must be written and read in one piece.
        self._words = self._resources.enter_context(memoryview(self.memory).cast("Q"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._resources.close()

    def post(self, kind, *fields):
        self.post_body(kind, encode(*fields))

    def post_body(self, kind, body, claimed_size=None):
        self.sent += 1
        slot = slot_of(TO_DAEMON, self.sent)
        at = slot + 8 if len(body) <= SLOT_BYTES - 8 else TO_DAEMON + LONG_BODY
        self.memory[at : at + len(body)] = body
        self._words[slot // 8] = self.sent << 32 | kind << 24 | (claimed_size or len(body))
        # Python has no fence to put before a look at whether the daemon sleeps.
        with contextlib.suppress(ConnectionError):
            self.socket.send(b"!")

    def receive(self):
        """The kind and the bytes of a part or a reply."""
        self.received += 1
        slot, deadline = slot_of(TO_CLIENT, self.received), time.monotonic() + PATIENCE
        while (header := self._words[slot // 8]) >> 32 != self.received:
            assert time.monotonic() < deadline, "the daemon did not answer"
            time.sleep(0.0002)
        kind, size = Kind(header >> 24 & 0xFF), header & 0xFFFFFF
        at = slot + 8 if size <= SLOT_BYTES - 8 else TO_CLIENT + LONG_BODY
        texts = list(texts_of(self.memory[at : at + size]))
        if kind == Kind.ERROR:
            raise RingError(b" ".join(texts).decode(errors="replace"))
        return kind, *texts

    def begin_call(self, method, request=b"", sequence=""):
        self.post(Kind.CALL, sequence, self.authorization, method, request)

    def call(self, method, request=b"", sequence=""):
        self.begin_call(method, request, sequence)
        response = b""
        while (message := self.receive())[0] == Kind.PART:
            response += message[1]
            self.post(Kind.NEXT)
        return response + message[1]

    def stage(self, size):
        self.post(Kind.STAGE, "", self.authorization, size)
        self.staging_descriptor, self.staging = self._take_memory()

    def begin_transfer(self, kind, handle, size, *, offset=0, stream="", pinned="", sequence=""):
        self.post(kind, sequence, self.authorization, handle, offset, size, stream, pinned)

    def stripe(self, offset, size, pinned_offset=0):
        self.post(Kind.STRIPE, offset, size, pinned_offset)
        assert self.receive() == (Kind.REPLY, b"")

    def was_closed(self):
        """Waits for the daemon to hang up."""
        poll = select.poll()
        poll.register(self.socket, select.POLLRDHUP)
        return bool(poll.poll(1000 * PATIENCE))

    def _take_memory(self):
        text = b"!"
        while text == b"!":
            text, descriptors, _, _ = socket.recv_fds(self.socket, 4096, 1)
        if text != b"ok":
            raise RingError(text.decode().removeprefix("error "))
        if not descriptors:
            return None, None
        self._resources.callback(os.close, descriptors[0])
        return descriptors[0], self._resources.enter_context(mmap.mmap(descriptors[0], 0))
