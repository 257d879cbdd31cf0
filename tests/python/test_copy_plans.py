"""Plans that are made by hand: alone, on streams, and in batches."""

import numpy as np
import pytest

import gpumemd
from gpumemd import CopyLayout, InvalidArgumentError, Mode

pytestmark = pytest.mark.gpumemd(arguments=["--cpu-devices=2"])

MATRIX = np.arange(6, dtype=np.int16).reshape(2, 3)
TRANSPOSE = {
    "destination": CopyLayout(2, [Mode(3, 2), Mode(2, 1)], ["cpu:1"]),
    "destination_labels": "ji",
    "source": CopyLayout(2, [Mode(2, 3), Mode(3, 1)], ["cpu:0"]),
    "source_labels": "ij",
}


def test_a_plan_runs_many_times_at_any_offset_and_on_streams(client):
    source = client.upload(b"?" + MATRIX.tobytes(), device="cpu:0")
    destination = client.allocate(25, device="cpu:1")
    with client.create_copy_plan(**TRANSPOSE) as plan:
        assert sorted(plan.info.devices) == ["cpu:0", "cpu:1"]
        streams = [client.create_stream(device=device) for device in plan.info.devices]
        plan.run([destination], [(source, 1)], streams=streams, wait=True)
        plan.run([(destination, 13)], [(source, 1)])
        with pytest.raises(gpumemd.OutOfRangeError):
            plan.run([(destination, 14)], [source])
    assert destination.download() == MATRIX.T.tobytes() + b"\0" + MATRIX.T.tobytes()
    with pytest.raises(gpumemd.UnknownHandleError):
        plan.run([destination], [source])


def test_blocks_are_dealt_out_to_replicated_shards(client):
    dealt = Mode(7, 1, shard_count=2, block_size=2, block_stride=3)
    devices = ["cpu:0", "cpu:1"] * 2
    shards = [client.upload(b"......", device=device) for device in devices]
    plan = client.create_copy_plan(
        CopyLayout(1, [dealt], devices, replicas=2), CopyLayout(1, [Mode(7, -1)], ["cpu"])
    )
    plan.run(shards, [(client.upload(b"gfedcba", device="cpu"), 6)])
    assert [shard.download() for shard in shards] == [b"ab.ef.", b"cd.g.."] * 2


def test_a_batch_makes_runs_and_releases_plans(client):
    source = client.upload(MATRIX, device="cpu:0")
    batch = gpumemd.Batch()
    kept, passing = batch.create_copy_plan(**TRANSPOSE), batch.create_copy_plan(**TRANSPOSE)
    destination = batch.allocate(13, device="cpu:1")
    batch.run_copy_plan(passing, [(destination, 1)], [source])
    batch.release(passing)
    contents = batch.download(destination, offset=1)
    result = client.run(batch)
    assert result[contents] == MATRIX.T.tobytes()
    with pytest.raises(gpumemd.UnknownHandleError, match="released"):
        result[passing]

    again = gpumemd.Batch()
    again.run_copy_plan(result[kept], [result[destination]], [source])
    again.release(result[kept])
    client.run(again)
    assert result[destination].download(size=12) == MATRIX.T.tobytes()
    with pytest.raises(gpumemd.UnknownHandleError):
        client.run(again)


@pytest.mark.parametrize("labels", ["ii", "ik", "ijk", None])
def test_letters_that_do_not_pair_up_are_quoted(client, labels):
    with pytest.raises(InvalidArgumentError, match=f"'ji' and {labels!r} do not pair up"):
        client.create_copy_plan(**TRANSPOSE | {"source_labels": labels})


def test_plans_that_are_let_go_of_do_not_add_up_to_the_limit(client):
    batch = gpumemd.Batch()
    for _ in range(count := min(client.info.limits.batch_operations, 1000)):
        batch.create_copy_plan(**TRANSPOSE)
    for _ in range(client.info.limits.plans // count + 2):
        assert client.run(batch).completed == count
