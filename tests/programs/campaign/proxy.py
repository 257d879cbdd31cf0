"""A TCP proxy on loopback that cuts and stalls connections."""

import asyncio
import contextlib
import socket
import struct
import threading
import time


class Proxy:
    def __init__(self):
        self.target_port = None  # Where the daemon listens now.
        self._links = {}  # By the writer towards the client: until when it is stalled.
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(
            asyncio.start_server(self._serve, "127.0.0.1", 0)
        )
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def close(self):
        self._loop.call_soon_threadsafe(self._server.close)

    def cut(self, random, share):
        self._to_some(random, share, self._reset)

    def stall(self, random, share, seconds):
        until = time.monotonic() + seconds
        self._to_some(random, share, lambda link: self._links.update({link: until}))

    def _to_some(self, random, share, action):
        async def act():
            for link in list(self._links):
                if random.random() < share:
                    action(link)

        asyncio.run_coroutine_threadsafe(act(), self._loop).result()

    @staticmethod
    def _reset(writer):
        with contextlib.suppress(OSError):
            no_linger = struct.pack("ii", 1, 0)
            writer.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, no_linger
            )
        writer.transport.abort()

    async def _serve(self, from_client, to_client):
        async def pump(reader, writer):
            with contextlib.suppress(OSError):
                while data := await reader.read(1 << 20):
                    await asyncio.sleep(max(0, self._links[to_client] - time.monotonic()))
                    writer.write(data)
                    await writer.drain()
            writer.close()

        try:
            from_daemon, to_daemon = await asyncio.open_connection("127.0.0.1", self.target_port)
        except OSError:
            self._reset(to_client)
            return
        self._links[to_client] = 0
        await asyncio.gather(pump(from_client, to_daemon), pump(from_daemon, to_client))
        del self._links[to_client]
