"""Copy plans through the raw protocol, on every backend."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from programs import BIN, Daemon, Stub, fails

MATRIX = [(4, 6), (6, 1)]


def mode(extent, stride, shard_count=0, block_size=0, block_stride=0):
    return locals()


def layout(modes, devices=("",), element_bytes=4, replicas=0):
    modes = [mode(*fields) for fields in modes]
    return locals()


def request(to, source, to_labels=None, source_labels=None):
    return {
        "destination": to,
        "source": source,
        "destination_labels": range(len(to["modes"])) if to_labels is None else to_labels,
        "source_labels": range(len(source["modes"])) if source_labels is None else source_labels,
    }


def plan(stub, *arguments):
    return stub.CreateCopyPlan(**request(*arguments)).plan


def shards(*given):
    pairs = (shard if isinstance(shard, tuple) else (shard, 0) for shard in given)
    return [{"handle": handle, "offset_bytes": offset} for handle, offset in pairs]


def upload(stub, array, device=""):
    handle = stub.Allocate(size_bytes=array.nbytes, device=device).buffer.handle
    header = {"handle": handle, "size_bytes": array.nbytes}
    stub.Upload([{"header": header, "data": array.tobytes()}])
    return handle


def counting(*shape):
    return np.arange(1, np.prod(shape) + 1, dtype=np.int32).reshape(shape)


@pytest.fixture
def cpu_stub():
    """For what the daemon refuses before it uses any device."""
    with Daemon("--backend=cpu", "--cpu-devices=2", "--listen=127.0.0.1:0") as daemon:
        stub = Stub(daemon.addresses[0]).lease()
        with stub.channel:
            yield stub


def test_a_batch_makes_runs_and_destroys_a_plan(stub):
    array = counting(4, 6)
    transpose = request(layout([(6, 4), (4, 1)]), layout(MATRIX), [1, 0])
    run = {"plan": "$0", "destination": shards("$1"), "source": shards(upload(stub, array))}
    reply = stub.Batch(
        operations=[
            {"create_copy_plan": transpose},
            {"allocate": {"size_bytes": array.nbytes}},
            {"create_stream": {}},
            {"run_copy_plan": run | {"streams": ["$2"]}},
            {"destroy_copy_plan": {"plan": "$0"}},
            {"destroy_copy_plan": {"plan": "$0"}},
            {"download": {"handle": "$1", "stream": "$2"}},
            {"run_copy_plan": run},
        ]
    )
    assert reply.results[6].download.data == array.T.tobytes()
    assert reply.failure.reason == "UNKNOWN_HANDLE"


def test_columns_become_rows_over_all_devices(stub):
    devices = [device.id for device in stub.ListDevices().devices]
    count = len(devices)
    array = counting(5 * count, 7 * count)
    rows = layout([(5 * count, 7 * count, count, 5), (7 * count, 1)], devices)
    columns = layout([(5 * count, 7), (7 * count, 1, count, 7)], devices)
    created = stub.CreateCopyPlan(**request(rows, columns))
    assert created.devices == devices
    gpus = [device for device in devices if device.startswith("cuda")]
    assert sorted(created.workspace_bytes) == gpus
    assert (created.host_workspace_bytes > 0) == bool(gpus)

    sources = [upload(stub, *pair) for pair in zip(np.hsplit(array, count), devices, strict=True)]
    targets = [upload(stub, np.zeros((5, 7 * count), np.int32), device) for device in devices]
    streams = [stub.CreateStream(device=device).stream for device in devices]
    run = {"destination": shards(*targets), "source": shards(*sources), "streams": streams}
    stub.RunCopyPlan(plan=created.plan, wait=True, **run)
    assert b"".join(map(stub.read, targets)) == array.tobytes()


def test_a_replica_on_the_same_device_needs_no_workspace(stub):
    source = layout(MATRIX, ["cpu", ""], replicas=2)
    created = stub.CreateCopyPlan(**request(layout(MATRIX), source))
    assert (dict(created.workspace_bytes), created.host_workspace_bytes) == ({}, 0)


def test_unusual_sources_and_shapes(stub):
    array = counting(4, 6)
    source = upload(stub, array)
    for to, modes, first, expected in [
        (MATRIX, [(4, -6), (6, -1)], 23, array[::-1, ::-1]),
        (MATRIX, [(4, 0), (6, 1)], 6, np.broadcast_to(array[1], (4, 6))),
        ([], [], 9, array[1, 3]),
        ([(1, 2**62)], [(1, -(2**63))], 9, array[1, 3]),
        ([(0, 1), (9, 0)], [(0, 1), (9, 99)], 1000, array[:0]),
    ]:
        target = stub.allocate(expected.nbytes)
        run = {"destination": shards(target), "source": shards((source, 4 * first))}
        stub.RunCopyPlan(plan=plan(stub, layout(to), layout(modes)), **run)
        assert stub.read(target) == expected.tobytes()


def test_interleaved_slices_of_one_buffer_do_not_overlap(stub):
    array = counting(100, 100)
    handle = upload(stub, array)
    for modes, distance in ([(5000, 2)], 1), ([(100, 100), (40, 1)], 50):
        run = {"destination": shards(handle), "source": shards((handle, 4 * distance))}
        stub.RunCopyPlan(plan=plan(stub, layout(modes), layout(modes)), **run)
    array[:, ::2] = array[:, 1::2]
    array[:, :40] = array[:, 50:90]
    assert stub.read(handle) == array.tobytes()


def test_bad_layouts_are_refused(cpu_stub):
    good = layout(MATRIX)
    for text, *arguments in [
        ("expected 2 label(s) for the source, one for each mode, found 1", good, good, None, [0]),
        ("to have 2 mode(s) like the destination, found 1", good, layout([(24, 1)])),
        ("at most 64 modes in the source, found 65", good, layout([(1, 1)] * 65)),
        ("expected the destination's label 7 once, found it 2 times", good, good, [7, 7]),
        ("label 1 among the source's, found only 0, 5", good, good, None, [0, 5]),
        ("the destination's extent 4, found 6", good, good, None, [1, 0]),
        ("1, 2, 4, 8 or 16 bytes, found 3", good, layout(MATRIX, element_bytes=3)),
        ("4 byte(s) like the destination's, found 8", good, layout(MATRIX, element_bytes=8)),
        ("source's mode 0: expected an extent", good, layout([(-4, 1)])),
        ("found 2 and a block size of 0", good, layout([(4, 1, 2)])),
        ("expected 2 device(s) for the source", good, layout([(4, 1, 2, 2)])),
        ("the source overflows", good, layout([(4, 2**62), (6, 1)])),
        ("the source overflows", good, layout([(4, 1, 1, 2, -(2**63)), (6, 1)])),
        ("the source overflows", good, layout([(2**40, 0), (2**40, 0)])),
        ("the destination overlaps itself", layout([(4, 5), (6, 1)]), good),
        ("the destination overlaps itself", layout([(4, 0), (6, 1)]), good),
    ]:
        with fails("INVALID_ARGUMENT", text):
            plan(cpu_stub, *arguments)
    with fails("UNKNOWN_DEVICE", "cuda:9"):
        plan(cpu_stub, good, layout(MATRIX, ["cuda:9"]))
    with fails("LIMIT_EXCEEDED", "shards, and at most 1024"):
        plan(cpu_stub, good, layout([(4, 1, 2**32 - 1, 1)] * 9))
    with fails("LIMIT_EXCEEDED", "pieces, and at most 65536"):
        plan(cpu_stub, layout([(3, 3**i) for i in range(17)]), layout([(3, 1, 1, 2, 0)] * 17))


def test_bad_runs_are_refused_before_any_byte_moves(cpu_stub):
    stub = cpu_stub
    halves = layout([(4, 6, 2, 2), (6, 1)], ["cpu:0", "cpu:0"])
    source, one, other = upload(stub, counting(4, 6)), stub.allocate(96), stub.allocate(48)
    good = {
        "plan": plan(stub, halves, layout(MATRIX)),
        "destination": shards(one, other),
        "source": shards(source),
    }
    far = upload(stub, counting(4, 6), "cpu:1")
    far_stream = stub.CreateStream(device="cpu:1").stream
    read_only = stub.Retain(handle=other, read_only=True).buffer.handle
    backwards = plan(stub, halves, layout([(4, -6), (6, 1)]))

    def refused(reason, text, **changes):
        with fails(reason, text):
            stub.RunCopyPlan(**good | changes)

    invalid = "INVALID_ARGUMENT"
    refused(invalid, "expected 2 shard(s) of the destination, found 1", destination=shards(one))
    refused(invalid, "expected 1 shard(s) of the source, found 0", source=[])
    refused(invalid, "expected no streams or 1", streams=[far_stream] * 2)
    refused(invalid, "expected stream 0 on cpu:0, found it on cpu:1", streams=[far_stream])
    refused(invalid, "source's shard 0 on cpu:0, found it on cpu:1", source=shards(far))
    refused(invalid, "expected plan, found handle", plan=one)
    refused(invalid, "and the source's shard 0 to be apart", source=shards(one))
    refused(invalid, "and the destination's shard 1 to be", destination=shards(one, (one, 47)))
    refused("OUT_OF_RANGE", "0 to 48, found it from 1 to 49", destination=shards(one, (other, 1)))
    refused("OUT_OF_RANGE", "0 to 96, found it from -72 to 24", plan=backwards)
    refused("OUT_OF_RANGE", "leaves its buffer", source=shards((source, 2**64 - 4)))
    refused("READ_ONLY", "writable", destination=shards(one, read_only))
    with Daemon("--backend=cpu", "--listen=127.0.0.1:0") as second:
        foreign = Stub(second.addresses[0]).lease()
        refused("OTHER_DAEMON", "", plan=plan(foreign, halves, layout(MATRIX)))
        refused("OTHER_DAEMON", "the source's shard 0", source=shards(foreign.allocate(96)))
        refused("OTHER_DAEMON", "", streams=[foreign.CreateStream().stream])
    tensors = [{"name": "t", "handle": other, "layout": {"dtype": "DTYPE_U8", "shape": [48]}}]
    stub.Publish([{"header": {"name": "sealed", "tensor_count": 1}, "tensors": tensors}])
    refused("READ_ONLY", "published")
    assert stub.read(one) + stub.read(other) == bytes(144)


def test_a_run_without_room_for_its_workspace_is_refused():
    # Blocks of 30 by 30 and of 31 by 31 cut each other so finely that the copy is relayed.
    modes = [[(900, 999, 1, size, 1000 * size), (900, 1, 1, size, size + 1)] for size in (30, 31)]
    with Daemon("--backend=cpu", "--memory-limit=8MiB", "--listen=127.0.0.1:0") as daemon:
        stub = Stub(daemon.addresses[0]).lease()
        created = stub.CreateCopyPlan(**request(*map(layout, modes)))
        assert dict(created.workspace_bytes) == {"cpu:0": 4 * 900 * 900}
        target, source = stub.allocate(4 << 20), stub.allocate(4 << 20)
        with fails("OUT_OF_MEMORY", "the plan's workspace"):
            stub.RunCopyPlan(plan=created.plan, destination=shards(target), source=shards(source))


@pytest.mark.parametrize(("tool", "percent"), [("memcheck", "100"), ("racecheck", "10")])
def test_compute_sanitizer_finds_nothing_in_the_kernels(tool, percent):
    if not Path("/dev/nvidiactl").exists() or not shutil.which("compute-sanitizer"):
        pytest.skip("needs a GPU and compute-sanitizer")
    tests = "CopyTest.*" if tool == "memcheck" else "CopyTest.*Random*:CopyTest.Narrow*"
    sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=9"]
    subprocess.run(
        [*sanitizer, BIN / "plan_test", f"--gtest_filter={tests}"],
        env=os.environ | {"GPUMEMD_TEST_BACKEND": "cuda", "GPUMEMD_TEST_PERCENT": percent},
        check=True,
    )
