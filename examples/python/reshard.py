"""Reshards a column-parallel weight to row-parallel, without its leaving the daemon.

Start gpumemd, then:

    python reshard.py [DEVICE ...]

By default there is a shard on each of the daemon's devices, and at least two.
"""

from __future__ import annotations

import argparse

import numpy as np

import gpumemd


def show(title: str, weight: gpumemd.ShardedTensor) -> None:
    print(f"{title}: {', '.join(f'{s.shape} on {s.device}' for s in weight.shards)}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Reshards a weight from columns to rows.")
    parser.add_argument("devices", nargs="*", help="one for each shard, such as cuda:0 cuda:1")
    devices = parser.parse_args().devices
    values = np.random.default_rng(0).standard_normal((1024, 4096), np.float32)

    with gpumemd.connect() as client:
        if not devices:
            devices = [device.id for device in client.list_devices()]
            devices *= 2 if len(devices) == 1 else 1
        by_columns = client.upload_tensor(values).shard(1, devices)
        show("column-parallel", by_columns)

        # Each device gets its rows straight from the others: the whole is never in one place.
        by_rows = by_columns.reshard(0)
        show("row-parallel", by_rows)

        joined = np.concatenate([shard.numpy() for shard in by_rows.shards])
        print(f"the rows are the weight's: {np.array_equal(joined, values)}")


if __name__ == "__main__":
    main()
