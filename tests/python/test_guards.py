"""Mistakes with shared tensors work on private copies or raise, on host memory and on a GPU."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest

import gpumemd

torch = pytest.importorskip("torch")
shared = pytest.importorskip("gpumemd.torch")
nn = torch.nn

from gpumemd.torch._guard import _allow_access, run_of  # noqa: E402

pytestmark = [pytest.mark.gpumemd(allow_leaks=True), pytest.mark.usefixtures("device")]


class Scaled(nn.Parameter):
    pass


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(8, 4)
        self.linear = nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4)
        self.gain = Scaled(torch.rand(4))

    def forward(self):
        hidden = self.embedding(torch.arange(8, device=self.gain.device))
        return self.norm(self.linear(hidden) @ self.linear.weight.T) * self.gain


@pytest.fixture
def device(client):
    return "cpu" if client.list_devices()[0].is_cpu else "cuda"


@pytest.fixture
def pair(client, device):
    """A model on shared memory, and an ordinary one like it."""
    model = Model().to(device).eval().requires_grad_(False)
    ordinary = copy.deepcopy(model)
    shared.publish(client, "m", model)
    return model, ordinary


def step(model, optimizer=torch.optim.AdamW, **options):
    model.requires_grad_()().sum().backward()
    optimizer(model.parameters(), **options).step()


def scale_data(model):
    model.linear.weight.data *= 2


def set_rows(model):
    for row in model.linear.weight:
        row[1:] = 0


def change_earlier_view(model):
    view = model.linear.weight.view(-1).chunk(2)[1]
    model.linear.weight.add_(1)
    view.neg_()


WRITES = {
    "load_state_dict": lambda m: m.load_state_dict({k: v + 1 for k, v in m.state_dict().items()}),
    "state_dict": lambda m: m.state_dict()["linear.bias"].zero_(),
    "init": lambda m: (torch.manual_seed(0), m.linear.reset_parameters()),
    "data": scale_data,
    "rows": set_rows,
    "views": change_earlier_view,
    "transposed": lambda m: m.linear.weight.T[0].fill_(3),
    "new parameter": lambda m: setattr(
        m.linear, "bias", nn.Parameter(m.linear.bias, False).mul_(2)
    ),
    "subclass": lambda m: m.gain.div_(2),
    "train": lambda m: (m.train()(), m.eval()),
    "optimizer": lambda m: step(m, foreach=True),
    "fused optimizer": lambda m: step(m, fused=True),
    "inference mode": torch.inference_mode()(lambda m: m.linear.bias.add_(1)),
    "half": lambda m: m.half().float(),
    "new module": lambda m: setattr(m, "linear", copy.deepcopy(m.linear).half().float()),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=list(WRITES))
def test_a_write_is_private_and_keeps_the_model_from_mixing_versions(client, device, pair, write):
    model, ordinary = pair
    before = ordinary()
    write(model), write(ordinary)
    assert model().equal(ordinary())
    assert not model().equal(before)
    shared.attach(other := Model(), client.open("m"))
    assert other().equal(before)

    weights = shared.weights_of(model)
    weights.sleep()
    weights.wake()
    shared.push(client, "m", Model().to(device))
    with pytest.raises(gpumemd.LayoutMismatchError, match=r"replaced '\w+.*private="):
        weights.wake()
    assert model().equal(ordinary())


def test_only_what_is_written_is_copied_and_it_becomes_ordinary(pair):
    model, _ = pair
    model.linear.bias.zero_(), model.gain.zero_(), model.to(model.gain.device).float()
    own = {name: type(p) for name, p in model.named_parameters() if run_of(p) is None}
    assert own == {"gain": Scaled, "linear.bias": nn.Parameter}


def test_an_embedding_that_renormalizes_itself_is_private(client, device):
    shared.publish(client, "m", model := nn.Embedding(4, 4, max_norm=0.1, device=device))
    assert model(torch.arange(4, device=device)).norm(dim=1).max() < 0.11


def test_a_sleeping_tensor_raises_with_its_name(pair):
    model, ordinary = pair
    weights, view = shared.weights_of(model), model.linear.weight[1:].t()
    weights.sleep()
    for use, name in [
        (model, "embedding.weight"),
        (view.sum, "linear.weight"),
        (lambda: model.gain * 2, "gain"),
        (lambda: model.linear.bias.zero_(), "linear.bias"),
        (lambda: model.linear.bias.tolist(), "linear.bias"),
        (lambda: copy.deepcopy(model.norm), "norm.weight"),
        (lambda: torch.save(model.norm.weight, io.BytesIO()), "norm.weight"),
    ]:
        with pytest.raises((RuntimeError, gpumemd.Error), match=f"'{name}' is asleep; call wake"):
            use()
    weights.wake()
    assert model().equal(ordinary())
    assert view.equal(ordinary.linear.weight[1:].t())


def test_copies_are_ordinary_and_arrays_are_read_only(pair, device):
    model, ordinary = pair
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(copied.linear.weight) is nn.Parameter
        assert type(copied.norm.running_mean) is torch.Tensor
        assert copied().equal(ordinary())
    torch.save(model.state_dict(), saved := io.BytesIO())
    ordinary.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    if device == "cpu":
        with pytest.raises(ValueError, match="read-only"):
            model.linear.bias.numpy()[0] = 1


def test_a_compiled_model_is_one_graph_through_sleep_and_updates(client, device, pair):
    model, ordinary = pair
    graphs = []
    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    assert compiled().equal(ordinary())
    weights = shared.weights_of(compiled)
    weights.sleep()
    with pytest.raises(RuntimeError, match="asleep"):
        compiled()
    shared.push(client, "m", newer := Model().to(device).eval().requires_grad_(False))
    weights.wake()
    assert compiled().equal(newer())
    assert len(graphs) == 1


def test_compiled_code_that_writes_does_so_privately(pair):
    model, ordinary = pair

    @torch.compile(backend="aot_eager")
    def rescale(each):
        each.linear.weight.data.mul_(2)
        each.linear.bias.add_(1)
        return each.train()()

    assert rescale(model).allclose(rescale(ordinary))


def test_views_and_copies_of_shared_tensors_compile_into_one_graph(pair):
    def compute(model):
        w, rows = model.linear.weight, torch.tensor([1, 0], device=model.gain.device)
        picked = w[rows]
        picked += w.data[:2] + w.detach().t()[2:] + w.mT.chunk(2)[0] + w.view(2, 2, 4).unbind()[1]
        return picked * w.reshape(-1)[:4].unsqueeze(0).expand(2, 4) * model.gain.data.float()

    compiled = torch.compile(compute, fullgraph=True, backend="aot_eager")
    assert compiled(pair[0]).equal(compute(pair[1]))


def test_sending_a_tensor_to_another_process_leaves_it_shared(client, device, pair):
    model, _ = pair
    ForkingPickler.dumps(model.state_dict())
    shared.push(client, "m", newer := Model().to(device).eval())
    shared.weights_of(model).wake()
    assert model().equal(newer())


def test_backward_raises_while_asleep(pair):
    if _allow_access is None:
        pytest.skip("this PyTorch cannot make a storage raise for a while")
    model, _ = pair
    loss = model.requires_grad_()().sum()
    shared.weights_of(model).sleep()
    with pytest.raises(RuntimeError, match="asleep"):
        loss.backward()
