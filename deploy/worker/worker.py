"""An inference worker that keeps no weights of its own: it maps those that the daemon has loaded.

It uses its GPU if it has one and PyTorch, and otherwise the CPU and NumPy. It goes on while the
daemon restarts.
"""

from __future__ import annotations

import argparse
import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import gpumemd

MODEL = "perceptron.safetensors"
LAYERS = [f"layer{i}" for i in range(4)]


def infer(weights: Mapping[str, Any], batch: Any) -> Any:
    for name in LAYERS:
        batch = (batch @ weights[name]).clip(min=0)
    return batch


def choose_device() -> tuple[str, Callable[[Any], Any]]:
    """The device's name for the daemon, and what makes an array of a tensor mapped from it."""
    try:
        import torch
    except ImportError:
        return "cpu", np.asarray
    if not torch.cuda.is_available():
        return "cpu", np.asarray
    # Each container numbers its GPUs from 0, so only the UUID means the same to the daemon.
    return f"GPU-{torch.cuda.get_device_properties(0).uuid}", torch.from_dlpack


def stay_connected(client: gpumemd.Client) -> None:
    """Mappings need no daemon, but a new one should know who holds its bundles."""
    while True:
        time.sleep(1)
        with contextlib.suppress(gpumemd.Error):
            client.reconnect()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--once", action="store_true", help="exit after the first batch")
    parser.add_argument("--interval", type=float, default=10, help="seconds between batches")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # A container's first process has none.

    device, as_array = choose_device()
    name = f"perceptron-{device}"
    with gpumemd.connect() as client:
        # However many workers ask, the file is read once.
        client.load(name, MODEL, device=device)
        bundle = client.open(name)
        weights = {key: as_array(tensor) for key, tensor in bundle.map().items()}
        threading.Thread(target=stay_connected, args=[client], daemon=True).start()
        while True:
            error = float(abs(infer(weights, weights["input"]) - weights["output"]).max())
            if not error < 1e-3:
                sys.exit(f"the output is off by {error}")
            print(f"verified version {bundle.info.version} of {name}", flush=True)
            if arguments.once:
                return
            time.sleep(arguments.interval)


if __name__ == "__main__":
    main()
