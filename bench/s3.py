"""Loading a checkpoint from MinIO to the GPU, against Run:ai Model Streamer and MinIO's own rate.

The objects take 11 GB in /dev/shm if that has room, so that no disk sets the rate, and otherwise
in $TMPDIR. While they are uploaded they take twice that.
"""

from __future__ import annotations

import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

from figures import Baseline, report
from harness import GIB, MIB, gpu_daemon, median_seconds
from load import Tensors, is_installed, measure, with_runai, write_checkpoint
from minio_server import Minio

import gpumemd
import gpumemd.torch

BUCKET = "models"
RANGE = 32 * MIB
STREAMER_SETTINGS = [
    {
        "RUNAI_STREAMER_OBJ_CONCURRENCY": str(clients),
        "RUNAI_STREAMER_CHUNK_BYTESIZE": str(chunk),
        "RUNAI_STREAMER_S3_CLIENT_PART_SIZE": str(chunk),
        "RUNAI_STREAMER_ORDERED_YIELD": "0",
    }
    for clients in (2, 4, 16, 32)
    for chunk in (8 * MIB, 32 * MIB)
]


def upload(store: Minio, folder: Path) -> tuple[Tensors, dict[str, int]]:
    """Returns the tensors, and the size of each shard by its key."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch, ThreadPoolExecutor() as pool:
        tensors, shards = write_checkpoint(Path(scratch))
        list(
            pool.map(
                lambda file: store.put(BUCKET, f"model/{file.name}", file), Path(scratch).iterdir()
            )
        )
        return tensors, {f"model/{file.name}": file.stat().st_size for file in shards}


def discarding_rate(store: Minio, shards: Mapping[str, int], threads: int) -> float:
    """GB/s of ranged requests whose bytes go nowhere."""

    def read(key: str, start: int) -> None:
        buffer = bytearray(MIB)
        with store.send(
            "GET", f"/{BUCKET}/{key}", b"", {"range": f"bytes={start}-{start + RANGE - 1}"}
        ) as reply:
            while reply.readinto(buffer):
                pass

    ranges = [(key, start) for key, size in shards.items() for start in range(0, size, RANGE)]
    with ThreadPoolExecutor(threads) as pool:
        seconds = median_seconds(lambda: list(pool.map(lambda r: read(*r), ranges)), runs=1)
    return sum(shards.values()) / seconds / 1e9


def streamer_baselines(tensors: Tensors, shards: Mapping[str, int]) -> Iterator[Baseline]:
    """It streams to the device as vLLM's loader has it do. The target is against its best."""
    if not is_installed("runai_model_streamer_s3"):
        return
    os.environ["RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"] = "0"
    load = partial(with_runai, [f"s3://{BUCKET}/{key}" for key in shards])

    def rate(settings: Mapping[str, str], runs: int = 1) -> float:
        with mock.patch.dict(os.environ, settings):
            found = measure(tensors, load, runs=runs)
        print(f"the streamer: {found:.2f} GB/s with {settings or 'its defaults'}", file=sys.stderr)
        return found

    default = rate({}, runs=5)
    tuned = rate(max(STREAMER_SETTINGS, key=rate), runs=5)
    yield Baseline("Run:ai Model Streamer, its best", max(default, tuned), target=1.2)
    yield Baseline("the same, by default", default)


def main(folder: Path) -> None:
    with Minio(folder) as store:
        store.make_bucket(BUCKET)
        os.environ.update(store.environment)
        tensors, shards = upload(store, folder)
        ceiling = max(discarding_rate(store, shards, threads) for threads in (16, 32))
        root = f"--model-root=s3://{BUCKET}"
        with gpu_daemon(root) as daemon, gpumemd.connect(daemon.unix) as client:

            def start_afresh() -> None:
                for bundle in client.list():
                    client.unpublish(bundle.name)

            def read(_: object) -> Tensors:
                return gpumemd.torch.state_dict(client.open("model"))

            load = partial(client.load, "model", f"s3://{BUCKET}/model")
            ours = measure(tensors, load, start_afresh, read)
        server = Baseline("MinIO, to a reader that discards", ceiling, ceiling=True)
        report("Load from S3", ours, "GB/s", *streamer_baselines(tensors, shards), server)


if __name__ == "__main__":
    in_memory = shutil.disk_usage("/dev/shm").free > 22 * GIB
    with tempfile.TemporaryDirectory(dir="/dev/shm" if in_memory else None) as scratch:
        print(f"MinIO's objects are in {scratch}", file=sys.stderr)
        main(Path(scratch))
