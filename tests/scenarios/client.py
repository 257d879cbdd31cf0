"""The Python client, as tests/python/test_scenarios.py drives it. client.cc is its twin.

Each line of input is a command. The answer is "ok", perhaps with a result, or an error's reason.
"""

import math
import os
import select
import sys
import threading

import numpy as np

import gpumemd


class Scenario:
    def __init__(self):
        self.tensors, self.followers, self.arrived = {}, [], []

    def connect(self, address, timeout, reconnect_timeout, ttl):
        self.client = gpumemd.connect(
            address, timeout=timeout / 1e3, reconnect_timeout=reconnect_timeout / 1e3, ttl=ttl / 1e3
        )

    def make(self, name, *shape):
        data = (np.arange(math.prod(shape)) % 251).astype("u1").reshape(shape)
        return self._keep(name, self.client.upload_tensor(data))

    def read(self, name):
        return self.tensors[name].numpy().tobytes().hex()

    def release(self, name):
        self.tensors[name].buffer.release()

    def copy(self, to, source):
        self.tensors[to].copy_from(self.tensors[source])

    def slice(self, name, source, axis, *bounds):
        return self.select(name, source, axis, slice(*bounds))

    def select(self, name, source, axis, index):
        key = [slice(None)] * self.tensors[source].ndim
        key[axis] = index
        return self._keep(name, self.tensors[source][tuple(key)])

    def permute(self, name, source, *axes):
        return self._keep(name, self.tensors[source].permute(axes))

    def shard(self, name, axis, count):
        shards = self.tensors[name].shard(axis, ["cpu"] * count).shards
        return ",".join(shard.numpy().tobytes().hex() for shard in shards)

    def publish(self, bundle, name):
        self.client.publish(bundle, {"t": self.tensors[name]})

    def load(self, bundle, path):
        self.client.load(bundle, path)

    def unpublish(self, bundle):
        self.client.unpublish(bundle)

    def open(self, name, bundle):
        return self._keep(name, self.client.open(bundle)["t"])

    def list(self):
        return " ".join(bundle.name for bundle in self.client.list())

    def claim(self, bundle, timeout):
        self.client.claim(bundle, timeout=timeout / 1e3)

    def wait(self, bundle, timeout):
        self.client.wait_for_version(bundle, timeout=timeout / 1e3)

    def follow(self, bundle, count):
        def follow():
            self.arrived.append(self.client.wait_for_version(bundle))

        for _ in range(count):
            self.followers.append(threading.Thread(target=follow))
            self.followers[-1].start()

    def join(self):
        for follower in self.followers:
            follower.join()
        return len(self.arrived)

    def fork(self):
        """The child ends when the test closes its input."""
        if child := os.fork():
            return child
        hangup = select.poll()
        hangup.register(sys.stdin, 0)
        hangup.poll()
        os._exit(0)

    def synchronize(self):
        self.client.synchronize()

    def reconnect(self):
        self.client.reconnect()

    def close(self):
        self.client.close()

    def _keep(self, name, tensor):
        self.tensors[name] = tensor
        return " ".join(map(str, tensor.shape))


def parse(word):
    return int(word) if word.lstrip("-").isdigit() else None if word == "None" else word


if __name__ == "__main__":
    scenario = Scenario()
    for line in sys.stdin:
        verb, *words = line.split()
        try:
            result = getattr(scenario, verb)(*map(parse, words))
            print("ok", "" if result is None else result, flush=True)
        except gpumemd.Error as error:
            print(f"{line.strip()}: {error}", file=sys.stderr)
            print(error.reason, flush=True)
