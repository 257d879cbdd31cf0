"""A trainer pushes copies, and followers wake into them."""

import copy
import os
import signal

import pytest

import gpumemd
from gpumemd.testing import Daemon

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from models import TOKENS, run, saved, tiny  # noqa: E402

from gpumemd.torch import (  # noqa: E402
    attach,
    from_pretrained,
    publish,
    push,
    state_dict,
    weights_of,
)
from gpumemd.torch._storage import same_bytes  # noqa: E402

pytestmark = pytest.mark.gpumemd(allow_leaks=True)


def train(model):
    tokens = TOKENS.to(model.device)
    model.train()(tokens, labels=tokens).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def as_served(trainer, folder, follower):
    """The output of the library's own load of what the trainer would save."""
    trainer.save_pretrained(folder)
    return run(type(follower).from_pretrained(folder, dtype=follower.dtype).to(follower.device))


def test_the_trainer_is_left_alone(client):
    trainer = tiny(tie_word_embeddings=True)
    train(trainer)
    before = [(p, p.data_ptr(), p.grad, p._version) for p in trainer.parameters()]
    push(client, "m", torch.compile(trainer, backend="eager"))
    assert trainer.training
    for now, (then, address, grad, version) in zip(trainer.parameters(), before, strict=True):
        assert (now is then, now.grad is grad, type(now)) == (True, True, torch.nn.Parameter)
        assert (now.data_ptr(), now._version, now.requires_grad) == (address, version, True)
    pushed, expected = state_dict(client.open("m")), copy.deepcopy(trainer.state_dict())
    train(trainer)
    assert pushed.keys() == expected.keys()
    assert all(pushed[name].equal(tensor) for name, tensor in expected.items())


@pytest.mark.parametrize("first", ["load", "push"])
@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "mixtral", "t5"])
def test_followers_wake_into_what_is_pushed(daemon, client, tmp_path, architecture, first):
    trainer = tiny(architecture, decoder_start_token_id=0)
    if first == "load":
        copy.deepcopy(trainer).bfloat16().save_pretrained(daemon.model_root, max_shard_size="90KB")
        client.load("m", daemon.model_root, metadata={"run": "a"})
    else:
        push(client, "m", trainer, metadata={"run": "a"}, device=client.list_devices()[0].id)
    follower = from_pretrained("m")
    weights, addresses = weights_of(follower), [p.data_ptr() for p in follower.parameters()]
    for step in range(2):
        train(trainer)
        info = push(client, "m", trainer, metadata={"step": str(step)}, device=str(follower.device))
        weights.wake()
        assert weights.info.version == info.version
        assert weights.metadata == {"format": "pt", "run": "a", "step": str(step)}
        assert run(follower).equal(as_served(trainer, tmp_path, follower))
    assert [p.data_ptr() for p in follower.parameters()] == addresses
    assert len(client.list()) == (2 if architecture == "mixtral" else 1)


def test_what_the_model_lacks_is_carried_over_and_what_has_no_place_is_refused(client):
    trainer = torch.nn.Linear(2, 2)
    client.publish("m", {"steps": torch.tensor([7]), **trainer.state_dict()}, files={"a": b"b"})
    weights = attach(follower := torch.nn.Linear(2, 2), client.open("m"))
    push(client, "m", newer := torch.nn.Linear(2, 2))
    weights.wake()
    assert follower.weight.cpu().equal(newer.weight)
    assert (weights["steps"].item(), client.open("m").read_file("a")) == (7, b"b")
    for model, fault in [
        (torch.nn.Linear(2, 3), r"its 'weight' is F32\[2, 2\]"),
        (torch.nn.Sequential(trainer), "it has no '0.weight'"),
        ({"steps": torch.ones(1)}, "'weight'|'steps' is I64"),
    ]:
        with pytest.raises(gpumemd.LayoutMismatchError, match=f"({fault}).*unpublish"):
            push(client, "m", model)
    assert client.open("m").info.version == weights.info.version


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["kept", "lost"])
def test_a_push_rides_out_a_restart(daemon, client, tmp_path, threads, how):
    client.load("m", saved(daemon.model_root, dtype=torch.bfloat16))
    follower, trainer = from_pretrained("m"), tiny()
    push(client, "m", trainer)
    os.kill(daemon.pid, how)
    train(trainer)
    pushing = threads.submit(push, client, "m", trainer)
    daemon.restart()
    assert pushing.result().version == client.open("m").info.version
    weights_of(follower).wake()
    assert run(follower).equal(as_served(trainer, tmp_path, follower))


def test_another_config_is_refused_but_not_what_trainers_change(daemon, client):
    client.load("m", saved(daemon.model_root))
    push(client, "m", tiny(use_cache=False, pad_token_id=3, attention_dropout=0.1))
    for setting in ({"num_hidden_layers": 1}, {"rms_norm_eps": 0.5}):
        with pytest.raises(gpumemd.LayoutMismatchError, match=f"another '{min(setting)}'"):
            push(client, "m", tiny(**setting))
    with pytest.raises(gpumemd.InvalidArgumentError, match="no tensors"):
        push(client, "m", {})
    (extended := tiny()).value_head = torch.nn.Linear(1, 1)
    with pytest.raises(gpumemd.LayoutMismatchError, match="no 'value_head"):
        push(client, "m", extended)


def test_a_name_that_follows_another_daemon_takes_no_push(daemon, client):
    push(client, "w", {"w": torch.ones(3)})
    root = f"gpumemd://{daemon.tcp_address}"
    with Daemon(arguments=[f"--model-root={root}"]) as other, other.connect() as follower:
        follower.load("w", f"{root}/w", follow=True)
        with pytest.raises(gpumemd.InvalidArgumentError, match=f"follows {root}/w"):
            push(follower, "w", {"w": torch.zeros(3)})
        assert follower.list()[0].follows


def test_what_a_checkpoint_does_without_is_not_pushed(daemon, client):
    client.load("m", saved(daemon.model_root, "marian"))
    names = list(client.open("m"))
    push(client, "m", tiny("marian"))
    assert list(client.open("m")) == names


def test_a_name_that_was_unpublished_takes_the_dtypes_of_the_next_push(client):
    for dtype in (torch.float16, torch.float32):
        push(client, "w", {"w": torch.full((3,), 0.1, dtype=dtype)})
        assert client.open("w")["w"].dtype.bits == 8 * dtype.itemsize
        client.unpublish("w")


def test_the_metadata_of_a_failed_push_is_forgotten(client):
    model = torch.nn.Linear(2, 2)
    push(client, "m", model, metadata={"run": "a"})
    with pytest.raises(gpumemd.InvalidArgumentError):
        push(client, "m", model, metadata={"run": "b", "note": "\ud800"})
    push(client, "m", model)
    assert client.open("m").metadata == {"run": "a"}


def test_every_bit_arrives_whatever_the_dtype_and_strides(client):
    def state(seed):
        bits = (torch.arange(48) * 37 + seed).to(torch.uint8)
        nans = torch.tensor([0x7F81 + seed, -1], dtype=torch.int16).view(torch.bfloat16)
        kinds = [torch.int8, torch.int64, torch.float8_e4m3fn, torch.float16, torch.complex64]
        return {str(kind): bits.clone().view(kind) for kind in kinds} | {
            "nans": nans,
            "transposed": bits.clone().view(torch.float32).reshape(3, 4).T,
            "expanded": torch.tensor([[seed], [2.0]]).expand(2, 3),
            "scalar": torch.tensor(seed / 2),
            "empty": torch.empty(0, 3),
        }

    publish(client, "m", state(0))  # It keeps the strides, and so do the pushes.
    for seed in (1, 2):
        push(client, "m", expected := state(seed))
        pushed = state_dict(client.open("m"))
        for name, tensor in expected.items():
            assert same_bytes(pushed[name], tensor), name
            assert pushed[name].stride() == tensor.stride(), name
