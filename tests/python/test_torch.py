"""gpumemd.torch on host memory. test_torch_gpu.py has what only a GPU can show."""

import concurrent.futures
import copy
import dataclasses
import io
import threading
import weakref

import numpy as np
import pytest
from support import KIB

import gpumemd
from gpumemd import Dtype, LayoutMismatchError, Tensor

torch = pytest.importorskip("torch")
shared = pytest.importorskip("gpumemd.torch")
nn = torch.nn

pytestmark = pytest.mark.gpumemd(backend="cpu")


@pytest.fixture
def client(gpumemd_client):
    yield gpumemd_client
    for bundle in gpumemd_client.list():
        gpumemd_client.unpublish(bundle.name)


class Model(nn.Module):
    """Has tied weights, a module in two places, and each kind of tensor that is not a weight."""

    def __init__(self, width=64):
        super().__init__()
        self.embedding = nn.Embedding(50, width)
        self.layers = nn.Sequential(*(nn.Linear(width, width) for _ in range(4)))
        self.again = self.layers[0]
        self.norm = nn.BatchNorm1d(width)
        self.head = nn.Linear(width, 50, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("frequencies", torch.arange(width) / width, persistent=False)
        self.mask = torch.arange(width) % 2

    def forward(self, tokens=None):
        hidden = self.embedding(torch.arange(8) if tokens is None else tokens)
        return self.head(self.norm(self.again(self.layers(hidden * self.frequencies * self.mask))))


def skeleton(make=Model):
    with torch.device("meta"):
        return make()


def is_shared(tensor):
    """Whether it lies in a read-only mapping of the daemon's memory."""
    with open("/proc/self/maps") as maps:  # noqa: PTH123
        for line in maps:
            begin, end = (int(address, 16) for address in line.split()[0].split("-"))
            if begin <= tensor.data_ptr() < end:
                return line.split()[1] == "r--s"
    raise AssertionError("the tensor is not mapped")


def as_bytes(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8).tolist()


def test_every_dtype_of_pytorchs_goes_there_and_back_in_place(client):
    names = "bool uint8 uint16 uint64 int8 int32 float16 bfloat16 float64 complex128 float8_e4m3fn"
    names += " float8_e5m2 float8_e4m3fnuz float8_e8m0fnu float4_e2m1fn_x2"
    bits = torch.arange(96, dtype=torch.uint8).reshape(2, 48) % 2
    tensors = {name: bits.clone().view(getattr(torch, name)) for name in names.split()}
    tensors |= {"scalar": torch.tensor(3), "empty": torch.empty(2, 0)}
    expected = {name: (t.dtype, t.shape, as_bytes(t)) for name, t in tensors.items()}
    shared.publish(client, "m", tensors)
    assert client.open("m")["float4_e2m1fn_x2"].shape == (2, 96)
    for seen in (tensors, shared.state_dict(client.open("m"))):
        assert {name: (t.dtype, t.shape, as_bytes(t)) for name, t in seen.items()} == expected
        assert all(is_shared(tensor) for tensor in seen.values() if tensor.numel())


def test_aliases_keep_their_strides_and_share_one_storage(client):
    base = torch.arange(48.0).reshape(6, 8)
    tensors = {
        "bytes": base.view(torch.uint8)[1, 3:],
        "transposed": base[1:].T,
        "rows": base[2:5, ::3],
        "broadcast": base[1].expand(4, 8),
        "alone": torch.arange(100_000)[5:7],
    }
    expected = {name: (tensor.stride(), tensor.tolist()) for name, tensor in tensors.items()}
    assert shared.publish(client, "m", tensors).info.resident_bytes["cpu:0"] < KIB
    for seen in (tensors, shared.state_dict(client.open("m"))):
        assert {name: (t.stride(), t.tolist()) for name, t in seen.items()} == expected
        storages = [tensor.untyped_storage().data_ptr() for tensor in seen.values()]
        assert len(set(storages[:4])) == 1
        assert seen["rows"].data_ptr() - seen["transposed"].data_ptr() == 32
        assert seen["alone"].untyped_storage().nbytes() == 16


def test_private_tensors_are_writable_and_take_their_aliases_along(client):
    base = torch.zeros(4)
    shared.publish(client, "m", {"a.x": base, "tail": base[2:], "b[0]": base + 1, "c": base + 2})
    weights = shared.state_dict(client.open("m"), private=["*.x", "b[0]"])
    weights["a.x"].add_(5)
    assert weights["tail"].tolist() == [5, 5]
    assert [name for name, tensor in weights.items() if is_shared(tensor)] == ["c"]
    assert client.open("m")["a.x"].numpy().tolist() == [0] * 4
    with pytest.raises(gpumemd.InvalidArgumentError, match="typo"):
        shared.state_dict(client.open("m"), private="typo")


def test_what_pytorch_cannot_show_or_the_daemon_hold_is_named(client):
    buffer = client.allocate(64)
    for fault, tensor in [
        ("negative strides", Tensor(buffer, np.uint8, [4])[::-1]),
        ("not aligned", Tensor(buffer, np.int32, [4], offset=1)),
        ("no F6_E2M3", Tensor(buffer, Dtype.F6_E2M3, [4])),
    ]:
        client.publish("m", {"odd": tensor})
        with pytest.raises(gpumemd.UnsupportedError, match=f"'odd'.*{fault}"):
            shared.state_dict(client.open("m"))
    for tensor in (torch.eye(2).to_sparse(), torch.eye(2, device="meta"), torch.tensor(1j).conj()):
        with pytest.raises(gpumemd.UnsupportedError, match="'odd' cannot be published"):
            shared.publish(client, "m", {"odd": tensor})


@pytest.mark.parametrize("inference_mode", [False, True])
def test_a_published_model_runs_on_the_shared_copy_and_so_does_a_skeleton(client, inference_mode):
    with torch.inference_mode(inference_mode):
        model = Model()
        expected = model.eval()().tolist()
    weights = shared.publish(client, "m", model.train())
    assert weights.keys() == model.state_dict().keys()
    attached = skeleton()
    assert shared.attach(attached, client.open("m")).unused == ()
    for each in (model, attached):
        assert each().tolist() == expected
        assert each.head.weight is each.embedding.weight
        assert all(map(is_shared, each.state_dict().values()))
        assert all(isinstance(p, nn.Parameter) and not p.requires_grad for p in each.parameters())
        assert not is_shared(each.frequencies)
    assert client.usage().used_bytes == weights.info.resident_bytes["cpu:0"]


def test_an_attached_model_can_be_copied_saved_and_trained_in_part(client):
    shared.publish(client, "m", Model())
    model = skeleton()
    weights = shared.attach(model, client.open("m"), private="head.*")
    Model().load_state_dict(weights)
    torch.save(model.norm.weight, saved := io.BytesIO())
    assert saved.tell() < 4 * KIB
    before = model()
    assert copy.deepcopy(model)().equal(before)
    before.sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert [name for name, p in model.named_parameters() if p.requires_grad] == ["embedding.weight"]
    assert not model().equal(before)


def test_publishing_never_holds_much_more_than_one_copy(client, monkeypatch):
    monkeypatch.setattr(shared._publish, "PIECE_BYTES", 16 * KIB)
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(20)))
    originals = [weakref.ref(weight.untyped_storage()) for weight in model.parameters()]
    allocate, held = shared._publish.allocate, []

    def watched(connection, size, device, **options):
        own = sum(storage().nbytes() for storage in originals if storage() is not None)
        held.append(own + client.usage().used_bytes + size)
        return allocate(connection, size, device, **options)

    monkeypatch.setattr(shared._publish, "allocate", watched)
    shared.publish(client, "m", model)
    assert held == [21 * 16 * KIB] * 20


@pytest.mark.gpumemd(memory_limit="6MiB")
@pytest.mark.parametrize("failure", ["memory", "name", "version"])
def test_a_failure_midway_leaves_the_model_as_it_was(client, monkeypatch, failure):
    model = Model().eval()
    if failure == "memory":
        monkeypatch.setattr(shared._publish, "PIECE_BYTES", KIB)
        model.too_large = nn.Linear(2048, 1024)
    expected = model()
    kind, name, version = {
        "memory": (gpumemd.OutOfMemoryError, "m", None),
        "name": (gpumemd.InvalidArgumentError, "", None),
        "version": (gpumemd.VersionMismatchError, "m", 5),
    }[failure]
    with pytest.raises(kind) as raised:
        shared.publish(client, name, model, expected_version=version)
    assert (client.list(), client.usage().used_bytes) == ([], 0), raised
    assert model().equal(expected)
    assert all(p.requires_grad and not is_shared(p) for p in model.parameters())


def test_a_model_that_does_not_fit_is_refused_and_stays_as_it_was(client):
    state = Model().state_dict()
    for fault, tensors in [
        ("lacks the model's 'norm.bias'", {k: v for k, v in state.items() if k != "norm.bias"}),
        (r"'norm.bias' is torch.float32 \[64\].*\[3\]", state | {"norm.bias": torch.ones(3)}),
        ("torch.int8", state | {"norm.bias": torch.ones(64, dtype=torch.int8)}),
        ("'frequencies', 'mask' is on the meta device.*meta_parameters", state),
    ]:
        client.publish("m", tensors)
        with pytest.raises(LayoutMismatchError, match=fault):
            shared.attach(model := skeleton(), client.open("m"))
        assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def test_a_checkpoint_without_buffers_or_ties_attaches(client):
    class Resetting(Model):
        def reset_parameters(self):
            self.frequencies.copy_(torch.arange(64) / 64)
            self.mask = torch.arange(64) % 2

    original = Model().eval()
    names = original.state_dict().keys() - {"embedding.weight", "again.weight", "again.bias"}
    client.publish("m", {name: original.state_dict()[name] for name in names} | {"extra": b""})
    with shared.meta_parameters():
        half_real = Model()
    assert all(parameter.is_meta for parameter in half_real.parameters())
    for model in (half_real, skeleton(Resetting)):
        assert shared.attach(model, client.open("m")).unused == ("extra",)
        assert model().equal(original())
        assert model.head.weight is model.embedding.weight


def test_unless_strict_a_model_keeps_what_the_bundle_lacks(client):
    client.publish("m", {"weight": torch.ones(1, 1, dtype=torch.bfloat16)})
    model = nn.Linear(1, 1)
    bias = model.bias.item()
    with pytest.raises(LayoutMismatchError, match="'bias'"):
        shared.attach(model, client.open("m"))
    shared.attach(model, client.open("m"), strict=False)
    assert (model.weight.dtype, model.bias.item()) == (torch.bfloat16, bias)


def test_making_a_skeleton_leaves_a_module_that_another_thread_builds_alone():
    register = nn.modules.module.register_module_parameter_registration_hook
    builder, skeletons = threading.current_thread(), []

    def make_skeleton():
        with shared.meta_parameters():
            return Model()

    def interrupt(*_):
        if threading.current_thread() is builder:
            skeletons.append(threads.submit(make_skeleton).result())

    # PyTorch notices a change to its hooks only if there is another to call.
    with (
        concurrent.futures.ThreadPoolExecutor(1) as threads,
        register(interrupt),
        register(lambda *_: None),
    ):
        real = nn.Linear(2, 2, bias=False)
    assert (real.weight.is_meta, skeletons[0].head.weight.is_meta) == (False, True)


def test_one_worker_builds_and_the_others_attach(daemon, client):
    builds = []

    def build():
        builds.append(Model())
        return builds[-1]

    def work(_):
        with daemon.connect() as worker:
            return shared.attach_or_build(worker, "m", skeleton=Model, build=build).model().tolist()

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        outputs = list(threads.map(work, range(4)))
    assert outputs == [builds.pop()().tolist()] * 4
    assert builds == []


def test_small_models_share_a_block_and_wake_to_each_version(client):
    follower = Model()
    weights = shared.publish(client, "m", follower)
    for number in range(5):
        shared.publish(client, f"other{number}", Model())
    assert client.usage().reserved_bytes == 2048 * KIB
    for _ in range(5):
        shared.publish(client, "m", newer := Model())
        weights.wake()
        assert follower().equal(newer())


def test_a_model_sleeps_and_wakes_to_a_new_version(client, monkeypatch):
    monkeypatch.setattr(shared._publish, "PIECE_BYTES", 16 * KIB)
    publisher, attached = Model(), skeleton()
    sleepers = [shared.publish(client, "m", publisher), shared.attach(attached, client.open("m"))]
    first = publisher()
    for weights in sleepers:
        weights.sleep()
    client.unpublish("m")
    assert (client.usage().used_bytes, sleepers[0].asleep) == (0, True)
    shared.publish(client, "m", Model(width=32))
    with pytest.raises(LayoutMismatchError):
        sleepers[0].wake()
    version = shared.publish(client, "m", newer := Model()).info.version
    for weights, model in zip(sleepers, (publisher, attached), strict=True):
        weights.wake()
        assert (weights.info.version, weights.asleep) == (version, False)
        assert model().equal(newer())
        assert not model().equal(first)


@dataclasses.dataclass
class Scales:
    pair: tuple


class Quantized(nn.Linear):
    """Keeps what it derives from its weights in attributes and containers."""

    def __init__(self):
        super().__init__(4, 4)
        self.doubled = 2 * self.weight.detach()
        self.scales = {"out": [Scales((None, self.weight.detach().amax(1)))]}

    def forward(self):
        return self.doubled @ self.scales["out"][0].pair[1] + self.bias


def test_derived_tensors_are_published_from_containers_too_and_follow_versions(client):
    publisher = Quantized()
    publisher.later = torch.ones(2)
    shared.publish(client, "m", publisher)
    weights = shared.attach(worker := Quantized(), client.open("m"))
    assert worker().equal(publisher())
    assert worker.later.tolist() == [1, 1]
    newer = Quantized()
    newer.later = torch.zeros(2)
    shared.push(client, "m", newer)
    weights.wake()
    assert worker().equal(newer())

    newer.scales["in"] = torch.ones(4)
    shared.publish(client, "m", newer)
    with pytest.raises(LayoutMismatchError, match=r"had 'scales\[in\]'"):
        shared.attach(Quantized(), client.open("m"))


def test_a_checkpoint_of_mixed_precision_needs_a_model_that_has_it(client):
    state = {"weight": torch.ones(1, 1, dtype=torch.bfloat16), "bias": torch.ones(1)}
    client.publish("m", state, metadata={"format": "pt"})
    with pytest.raises(LayoutMismatchError, match="'bias' is F32 and 'weight' is BF16"):
        shared.attach(model := nn.Linear(1, 1), client.open("m"))
    model.weight.data = model.weight.bfloat16()
    shared.attach(model, client.open("m"))
    assert is_shared(model.bias)


def test_a_model_that_is_published_as_all_private_goes_on_training(client):
    shared.publish(client, "m", model := Model(), private="*")
    model().sum().backward()
    assert model.training
    assert model.norm.weight.grad is not None
