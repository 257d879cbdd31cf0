"""Runs clients against a daemon and a keeper, does them harm, and judges what came of it.

The seed fixes the faults and each client's choices, but not how they interleave.
"""

import collections
import contextlib
import os
import random
import signal
import subprocess
import time
from pathlib import Path

from history import History
from programs import BIN, Daemon, Stub, backend_options, eventually
from proxy import Proxy

ATTACHED = 2


def descriptors(process):
    return len(list(Path(f"/proc/{process.pid}/fd").iterdir()))


def threads(process):
    """Without those of gRPC's own pools, which keep the size that they have once needed."""
    names = []
    for thread in Path(f"/proc/{process.pid}/task").iterdir():
        with contextlib.suppress(OSError):  # It has just ended.
            names.append((thread / "comm").read_text().strip())
    pooled = sum(name in ("default-executo", "event_engine", "grpc_global_tim") for name in names)
    assert pooled <= 2 * os.cpu_count() + 16
    return len(names) - pooled


class Campaign(contextlib.ExitStack):
    def __init__(self, directory, backend, seed, clients, largest_bytes, flags=()):
        super().__init__()
        self.directory, self.largest_bytes = directory, largest_bytes
        self.flag, self.environment = backend_options(backend)
        self.flags = flags
        self.random = random.Random(seed)
        self.counts = collections.Counter()
        self.address = f"unix:{directory}/socket"
        self.clients = [None] * clients
        self.log = self.enter_context((directory / "log").open("a"))
        self.proxy = self.enter_context(contextlib.closing(Proxy()))
        self.callback(lambda: [(c.kill(), c.wait()) for c in self.clients if c])

    def start_servers(self):
        self._start_keeper()
        self._start_daemon()

    def start_clients(self):
        for index in range(len(self.clients)):
            self._start_client(index)

    def _start_keeper(self):
        path = self.directory / "keeper"
        keeper = Daemon("--listen", path, program="gpumemd-keeper", stderr=self.log)
        self.keeper = self.enter_context(keeper)

    def _start_daemon(self):
        flags = [f"--listen={self.address}", "--listen=127.0.0.1:0"]
        flags += [self.flag, f"--keeper={self.directory}/keeper", *self.flags]
        self.daemon = self.enter_context(Daemon(*flags, env=self.environment, stderr=self.log))
        self.proxy.target_port = int(self.daemon.addresses[1].rpartition(":")[2])
        self.stub = Stub(self.address, timeout=60)

    def _start_client(self, index):
        address = self.proxy.address if index % 2 else self.address
        numbers = [index, len(self.clients), self.random.getrandbits(60), self.largest_bytes]
        with (self.directory / f"client{index}").open("a") as journal:
            command = [BIN / "campaign_client", address, *map(str, numbers)]
            self.clients[index] = subprocess.Popen(
                command, stdout=journal, stderr=self.log, env=self.environment
            )

    def _await_protection(self):
        def protected():
            usage = self.stub.GetUsage()
            return usage.keeper == ATTACHED and usage.unkept_bundles == 0

        assert eventually(protected, 60)

    def _some_clients(self):
        return self.random.sample(range(len(self.clients)), max(1, len(self.clients) // 16))

    def _linger(self):
        """Sometimes for longer than the clients' timeout, or the daemon's for the keeper."""
        time.sleep(self.random.choice([0.05, 0.3, 1, 3.5]))

    def kill_clients(self):
        for index in self._some_clients():
            self.clients[index].kill()
            assert self.clients[index].wait() == -signal.SIGKILL, self._last_words(index)
            self._start_client(index)

    def pause_clients(self):
        paused = [self.clients[index] for index in self._some_clients()]
        for client in paused:
            client.send_signal(signal.SIGSTOP)
        self._linger()
        for client in paused:
            client.send_signal(signal.SIGCONT)

    def cut_connections(self):
        self.proxy.cut(self.random, 0.5)

    def stall_connections(self):
        self.proxy.stall(self.random, 0.2, self.random.choice([0.5, 4, 8]))

    def pause_daemon(self):
        with self.daemon.paused():
            self._linger()

    def time_out_clients(self):
        """The other faults do so only by chance. Returns when one has audited its lease."""

        def audits():
            return sum(self._journal(index).count("audited") for index in range(len(self.clients)))

        with self.daemon.paused():
            time.sleep(4)
            before = audits()
        assert eventually(lambda: audits() > before, 60)

    def kill_daemon(self):
        self.daemon.kill()
        self._start_daemon()

    def kill_everything(self):
        self.daemon.kill()
        self.keeper.kill()
        self.start_servers()

    def evict(self):
        """For a while, demotes all that nobody uses, as fast as the clients open it again."""
        stub, end = Stub(self.address, timeout=60).lease(), time.monotonic() + 1.5
        with stub.channel:
            while time.monotonic() < end:
                stub.MakeRoom(size_bytes=1 << 60, partial=True)
            self.counts["woken"] += sum(tenant.wakes for tenant in stub.GetUsage().tenants)
            stub.CloseLease()

    def pause_keeper(self):
        with self.keeper.paused():
            self._linger()

    def kill_keeper(self):
        self.keeper.kill()
        assert eventually(lambda: self.stub.GetUsage().keeper != ATTACHED, 60)
        self._linger()
        self._start_keeper()
        self._await_protection()  # To lose the daemon before that is to lose both.

    def kill_daemon_under_paused_keeper(self):
        with self.keeper.paused():
            self._linger()
            self.daemon.kill()
        self._start_daemon()

    def harm(self, faults):
        """Does each of `faults` once, in a random order."""
        for fault in self.random.sample(faults, len(faults)):
            time.sleep(self.random.uniform(0.2, 1))
            self.check_alive()
            fault()
            self.counts[fault.__name__] += 1

    def check_alive(self):
        for server in (self.daemon, self.keeper):
            assert server.process.poll() is None, (self.directory / "log").read_text()[-3000:]
        for index, client in enumerate(self.clients):
            assert client.poll() is None, self._last_words(index)

    def _last_words(self, index):
        return self.clients[index].returncode, self._journal(index)[-1:]

    def _journal(self, index):
        return (self.directory / f"client{index}").read_text().splitlines()

    def finish(self):
        """Stops the clients, judges their bundles' histories, and removes those."""
        for client in self.clients:
            client.terminate()
        for index, client in enumerate(self.clients):
            # One that has only just started does not catch the signal yet.
            assert client.wait(180) in (0, -signal.SIGTERM), self._last_words(index)
        assert eventually(lambda: self.stub.GetUsage().leases == 0, 60)
        self._await_protection()

        stub = Stub(self.address).lease()
        instance = stub.GetInfo().instance
        names = {bundle.name for bundle in stub.List().bundles}
        for index in range(len(self.clients)):
            history, name = History(), f"client{index}"
            for line in self._journal(index):
                history.read(line)
                self.counts[line.split()[0]] += 1
            if name in names:
                [opened] = stub.Open(name=name)
                history.saw(int(opened.metadata["seed"]), opened.bundle.version, True, instance)
                stub.Unpublish(name=name)
            else:
                history.saw(0, 0, True, instance)
        for name in names:
            if name.startswith("race"):
                stub.Unpublish(name=name)
        stub.CloseLease()
        stub.channel.close()

    def resources(self):
        usage = self.stub.GetUsage()
        return {
            "memory": usage.total.reserved_bytes + sum(d.cached_bytes for d in usage.devices),
            "handles": usage.handles,
            "holders": len(self.stub.ListLeases().leases),
            "keeper's descriptors": descriptors(self.keeper.process),
            "daemon's descriptors": descriptors(self.daemon.process),
            "daemon's threads": threads(self.daemon.process),
        }
