"""A daemon beside a keeper that was started by hand."""

import contextlib

from programs import Daemon, Stub, backend_options, count_of, lasting

ATTACHED, AWAY = 2, 3


class Host:
    """A keeper and a daemon, each of which can be killed and started again."""

    def __init__(self, directory, backend):
        self.directory, self.path = directory, directory / "keeper"
        self.flag, self.environment = backend_options(backend)
        self.running = contextlib.ExitStack()
        self.daemon = None

    def start_keeper(self, **options):
        keeper = Daemon("--listen", self.path, program="gpumemd-keeper", **options)
        self.keeper = self.running.enter_context(keeper)

    def start(self, *flags, bearer=None):
        """Kills the daemon if there is one, starts another, and returns a client of that."""
        if self.daemon:
            self.daemon.kill()
        address = f"unix:{self.directory}/socket"
        own = [f"--listen={address}", f"--keeper={self.path}", f"--model-root={self.directory}"]
        daemon = Daemon(self.flag, *own, *flags or ["--cpu-devices=2"], env=self.environment)
        self.daemon = self.running.enter_context(daemon)
        return Stub(address, bearer=bearer).lease()

    def kept_descriptors(self):
        return count_of(self.keeper.process.pid, "fd")


def make_host(directory, backend):
    host = Host(directory, backend)
    with host.running:
        host.start_keeper()
        yield host
        if host.daemon and host.daemon.process.poll() is None:
            assert host.daemon.stop() == 0


def listing(stub):
    return {bundle.name: lasting(bundle) for bundle in stub.List().bundles}


def protected(stub):
    usage = stub.GetUsage()
    return usage.keeper == ATTACHED and usage.unkept_bundles == 0


def memory(stub):
    return [device.memory for device in stub.GetUsage().devices]
