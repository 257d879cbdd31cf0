"""What serves every engine, with an engine of a few lines. The real ones are in tests/engines."""

import dataclasses
import logging
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import gpumemd
from gpumemd._engines.adapter import Adapter
from gpumemd._engines.builder import Builder
from gpumemd._engines.checkpoint import Checkpoint, read_shards
from gpumemd._engines.ranks import Ranks
from gpumemd._engines.shared_model import SharedModel
from gpumemd.torch._guard import run_of

pytestmark = pytest.mark.gpumemd(allow_leaks=True, backend="cpu")
X = torch.ones(32)


class Layer(nn.Module):
    """Loading transposes its weight, derives a tensor and a number, and drops a parameter."""

    def __init__(self, width=32):
        super().__init__()
        weight = nn.Parameter(torch.empty(width, 32), requires_grad=False)
        self.weight, self.scale = weight, nn.Parameter(torch.empty(()), requires_grad=False)
        self.views = {"row": self.weight[0]}
        self.last = lambda: weight[-1].sum()  # Of the very object that the constructor made.
        self.register_buffer("table", torch.arange(4.0), persistent=False)
        self.register_buffer("calls", torch.zeros(()))
        self.kernel = None

    def process(self):
        self.weight.data = self.weight.data.t()
        self.weight.is_transposed = True
        self.tied, self.sums = self.weight, self.weight.sum(0)
        self.factor = self.scale.item()
        del self.scale

    def forward(self, x):
        self.calls += 1
        parts = x @ self.tied, self.sums, self.views["row"].sum(), self.last(), self.table.sum()
        return sum(parts) * self.factor


class Engine(Adapter):
    engine, logger, tag, recipe = "pytest", logging.getLogger(), "toy", None
    device, ranks = torch.device("cpu"), Ranks()

    def __init__(self, client, folder, construct=Layer, process=Layer.process):
        self.client, self.folder, self.loads = client, folder, 0
        self._construct, self._process = construct, process

    def find_checkpoint(self, model=None, revision=None):
        folder = model or self.folder
        return Checkpoint.of_files(folder, None, folder, [f"{folder}/model.safetensors"])

    def load(self, checkpoint, watch):
        self.loads += 1
        model = watch(self.construct)
        files = read_shards(self.client, self.device, checkpoint.files)
        for name, tensor in files if checkpoint.bundle is None else checkpoint.tensors():
            parameter = model.get_parameter(name)
            parameter.copy_(tensor[: len(parameter)] if tensor.ndim else tensor)
        self._process(model)
        return model

    def construct(self):
        return self._construct()

    def finish(self, model, attributes):
        model.weight.zero_()  # As careless as an engine can be.
        model.sums = torch.zeros_like(model.sums)


def save(folder, seed=0, scale=2.0):
    folder.mkdir(exist_ok=True)
    weight = torch.rand(32, 32, generator=torch.Generator().manual_seed(seed))
    save_file({"weight": weight, "scale": torch.tensor(scale)}, folder / "model.safetensors")
    return str(folder)


def expected(folder):
    model = Layer()
    model.load_state_dict(load_file(f"{folder}/model.safetensors"), strict=False)
    model.process()
    return model(X)


def test_all_that_loading_changed_is_restored(client, tmp_path):
    engine = Engine(client, save(tmp_path))
    first, second = (SharedModel(client, engine).attach() for _ in range(2))
    assert first(X).equal(expected(tmp_path))
    assert second(X).equal(expected(tmp_path))
    assert (engine.loads, second.calls.item()) == (1, 1)
    assert type(second.weight) is nn.Parameter
    assert run_of(second.weight) is not None
    assert second.tied is second.weight
    assert second.weight.is_transposed
    assert not hasattr(second, "scale")


def test_simultaneous_starts_build_once(daemon, tmp_path, threads):
    folder, all_ready = save(tmp_path), threading.Barrier(4)

    def start(_):
        engine = Engine(daemon.connect(), folder)
        all_ready.wait()
        assert SharedModel(engine.client, engine).attach()(X).equal(expected(folder))
        return engine.loads

    assert sum(threads.map(start, range(4))) == 1


def test_another_gpu_does_not_find_the_bundle(client, tmp_path):
    engine = Engine(client, save(tmp_path))
    checkpoint, builder = SharedModel(client, engine).checkpoint, Builder(client, engine)
    assert builder.find(checkpoint)
    builder.device = dataclasses.replace(builder.device, uuid="GPU-other")
    assert builder.find(checkpoint) is None


def test_a_setting_that_the_recipe_lacks_still_gets_its_own_weights(client, tmp_path):
    SharedModel(client, Engine(client, save(tmp_path))).attach()
    narrow = SharedModel(client, Engine(client, str(tmp_path), lambda: Layer(16))).attach()
    assert narrow(X).shape == (16,)
    assert len(client.list()) == 2


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: setattr(model, "kernel", object()), r"loading sets \.kernel to object"),
        (lambda model: setattr(model, "packed", [torch.ones(2)]), r"a tensor within \.packed"),
        (lambda model: setattr(model, "scale", torch.ones(2, device="meta")), "scale"),
    ],
)
def test_what_cannot_be_restored_is_refused(change, reason, client, tmp_path):
    engine = Engine(client, save(tmp_path), process=lambda m: (m.process(), change(m)))
    with pytest.raises(gpumemd.UnsupportedError, match=f"cannot be shared: .*{reason}"):
        SharedModel(client, engine).attach()


def test_new_weights_reach_derived_tensors_or_are_refused(client, tmp_path):
    old, new = save(tmp_path / "old"), save(tmp_path / "new", seed=1)
    shared = SharedModel(client, Engine(client, old))
    model = shared.attach()
    with pytest.raises(gpumemd.LayoutMismatchError, match="more than the values of tensors"):
        shared.stage(shared.find_checkpoint(save(tmp_path / "scaled", scale=3.0)))
    shared.stage(shared.find_checkpoint(new))
    assert model(X).equal(expected(old))
    shared.commit()
    assert model(X).equal(expected(new))
    assert [info.name.split(":")[0] for info in client.list()] == ["pretrained/new"]


def test_a_sleeper_whose_folder_was_saved_again_wakes_on_the_replicas_copy(client, tmp_path):
    engine = Engine(client, save(tmp_path))
    sleeper = SharedModel(client, engine)
    model = sleeper.attach()
    sleeper.sleep()
    save(tmp_path, seed=1)
    SharedModel(client, engine).attach()
    sleeper.wake(refresh=False)
    assert model(X).equal(expected(tmp_path))
    assert (engine.loads, len(client.list())) == (2, 1)


def test_sleep_does_not_drop_the_only_copy(client, tmp_path):
    shared = SharedModel(client, Engine(client, save(tmp_path)))
    model, before = shared.attach(), expected(tmp_path)
    client.unpublish(client.list()[0].name)
    shared.sleep()
    save(tmp_path, seed=1)
    shared.wake(refresh=True)
    assert model(X).equal(before)


def test_a_sleeper_wakes_though_the_daemon_has_lost_its_weights(daemon, client, tmp_path):
    shared = SharedModel(client, Engine(client, save(tmp_path)))
    model = shared.attach()
    shared.sleep()
    daemon.restart()
    shared.wake(refresh=False)
    assert model(X).equal(expected(tmp_path))


@pytest.mark.gpumemd(memory_limit="4MiB")
def test_a_file_that_has_no_room_in_the_daemon_is_read_directly(client, tmp_path):
    save_file({"large": torch.arange(2 << 20, dtype=torch.int32)}, tmp_path / "a.safetensors")
    ((_, tensor),) = read_shards(client, torch.device("cpu"), [tmp_path / "a.safetensors"])
    assert tensor.equal(torch.arange(2 << 20, dtype=torch.int32))


@pytest.mark.gpumemd(
    tenants=[{"name": "reader", "role": "read-only", "credentials": [{"token": "r" * 32}]}]
)
def test_read_only_credentials_are_told_why_they_cannot_be_first(daemon, tmp_path):
    reader = daemon.connect(token="r" * 32)
    with pytest.raises(gpumemd.PermissionDeniedError, match="first start one such engine"):
        SharedModel(reader, Engine(reader, save(tmp_path)))
