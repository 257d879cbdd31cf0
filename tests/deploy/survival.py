"""What must hold in every deployment when its daemon is replaced."""

import tempfile
from pathlib import Path

import numpy as np
from containers import MODEL_BYTES, eventually, start
from safetensors.numpy import load_file

import gpumemd

BUNDLE = "perceptron-cpu"


class Worker:
    """The example worker, started by `command`."""

    def __init__(self, stack, *command, **options):
        log = stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        self.log = Path(log.name)
        self.process = start(stack, *command, "--interval=0.5", stdout=log, **options)

    def verify(self):
        """Waits for a batch that begins after this call, and returns its model's version."""

        def batches():
            assert self.process.poll() is None
            return self.log.read_text().split("\n")[:-1]

        before = len(batches())
        verified, _, version, *_ = eventually(lambda: batches()[before + 1 :])[0].split()
        assert verified == "verified"
        return int(version)


def count_mappers(client):
    """A worker that has reconnected also has a new lease, which maps nothing."""
    return sum(bool(holder.mapped_bytes) for holder in client.describe_bundle(BUNDLE).holders)


class Served:
    """The model in the folder `models`, as `workers` share it through the daemon at `socket`."""

    def __init__(self, workers, models, socket, **credentials):
        self.workers = workers
        self.connect = lambda: gpumemd.connect(f"unix:{socket}", **credentials)
        self.version = workers[0].verify()
        self.expect_workers_to_go_on()
        # From here on, no daemon could load it again.
        (file,) = models.iterdir()
        self.weights = load_file(file)
        file.unlink()
        self.expect_it_kept()

    def expect_workers_to_go_on(self):
        assert {worker.verify() for worker in self.workers} == {self.version}

    def expect_it_kept(self):
        """Daemon and keeper have one copy of the same version and bytes, which the workers hold."""
        with self.connect() as client:
            eventually(lambda: client.describe_bundle(BUNDLE).bundle.kept)
            eventually(lambda: count_mappers(client) == len(self.workers))
            assert client.usage().used_bytes == MODEL_BYTES
            bundle = client.open(BUNDLE)
            assert bundle.info.version == self.version
            mapped = {name: np.asarray(tensor) for name, tensor in bundle.map().items()}
            np.testing.assert_equal(mapped, self.weights)
        self.expect_workers_to_go_on()
