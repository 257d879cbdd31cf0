"""The [[model]] tables of the configuration file."""

import signal

import pytest
from programs import eventually, fails, run
from tiered_host import DEVICE, DISK, info, make_tiered_host, publish, read, save, tiers, weights


@pytest.fixture
def host(short_path):
    for seed, name in enumerate("abcd"):
        save(short_path / f"{name}.safetensors", weights(seed))
    yield from make_tiered_host(short_path, "cpu")


def declare(host, **models):
    """Each is a source's stem, and when to load it."""
    tables = (
        f'[[model]]\nname = "{name}"\nsource = "{source}.safetensors"\nload = "{load}"\n'
        for name, (source, load) in models.items()
    )
    (host.directory / "config").write_text("cpu-devices = 2\n" + "".join(tables))
    if host.daemon and host.daemon.process.poll() is None:
        host.daemon.process.send_signal(signal.SIGHUP)
    return f"--config={host.directory}/config"


def test_models_load_at_start_on_open_or_locked_and_follow_a_reload(host):
    flag = declare(host, early=("a", "start"), late=("b", "open"), fixed=("c", "locked"))
    stub = host.start(flag)
    assert eventually(lambda: "fixed" in tiers(stub) and info(stub, "fixed").locked)
    assert tiers(stub) == {"early": DEVICE, "fixed": DEVICE}
    with fails("BUSY"):
        next(stub.Open(name="late", resident_only=True))
    assert read(stub, "late") == weights(1)
    fixed = info(stub, "fixed").version

    declare(host, late=("d", "open"), fixed=("c", "start"), new=("a", "start"))
    assert eventually(lambda: set(tiers(stub)) == {"late", "fixed", "new"})
    assert (read(stub, "late"), read(stub, "new")) == (weights(3), weights(0))
    assert (info(stub, "fixed").version, info(stub, "fixed").locked) == (fixed, False)
    assert eventually(lambda: all(bundle.durable for bundle in stub.List().bundles))

    stub = host.start(flag)
    assert eventually(lambda: tiers(stub) == {"fixed": DEVICE, "late": DISK, "new": DEVICE})
    assert info(stub, "fixed").version == fixed


def test_a_bad_model_or_reload_spoils_nothing_else(host):
    stub = host.start(
        declare(host, missing=("z", "start"), good=("a", "start"), mine=("b", "open"))
    )
    publish(stub, "mine", weights(9))
    with fails("UNKNOWN_FILE", 'declared model "missing"'):
        read(stub, "missing")
    assert read(stub, "good") == weights(0)
    declare(host, good=("a", "sometimes"))
    assert eventually(lambda: "keeping the previous models" in host.log())
    declare(host, good=("a", "start"), mine=("c", "start"))
    assert eventually(lambda: "a client has published that name" in host.log())
    declare(host)
    assert eventually(lambda: list(tiers(stub)) == ["mine"])
    assert read(stub, "mine") == weights(9)


def test_an_absolute_source_needs_no_root(host, tmp_path):
    save(tmp_path / "m.safetensors", weights(5))
    table = f'[[model]]\nname = "m"\nsource = "{tmp_path}/m.safetensors"\ndevice = "cpu:1"'
    (tmp_path / "config").write_text("\ufeffcpu-devices = 2\r\n" + table)
    stub = host.start(f"--config={tmp_path}/config")
    assert read(stub, "m") == weights(5)
    assert list(info(stub, "m").resident_bytes) == ["cpu:1"]
    with fails("PERMISSION_DENIED"):
        list(stub.Load(name="n", path=f"{tmp_path}/m.safetensors"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[model]\nname = "a"', ":1: each model is a table under [[model]]"),
        ('\n[[model]]\nname = "a"', ":2: a model needs a name and a source"),
        ('[[model]]\nname = "a"\nsorce = "b"', 'did you mean "source"'),
        ('[[model]]\nname = 1\nsource = "b"', "name must be a string"),
        ('[[model]]\nname = "a"\nsource = "b"\n' * 2, ':4: "a" is declared twice'),
        ('[[model]]\nname = "a"\nsource = "b"\ndevice = "cuda:7"', 'model "a": '),
    ],
)
def test_a_mistake_is_named_at_the_start(tmp_path, text, cause):
    (tmp_path / "config").write_text(text)
    flags = ["--backend=cpu", "--listen=127.0.0.1:0", "--keeper=none"]
    result = run("gpumemd", *flags, f"--config={tmp_path}/config", text=True)
    assert result.returncode in (1, 2)
    assert cause in result.stderr


def test_a_reload_wakes_nothing_unchanged_and_a_lock_goes_with_its_declaration(host):
    models = {"cold": ("a", "start"), "fixed": ("b", "locked")}
    stub = host.start(declare(host, **models))
    assert eventually(lambda: "fixed" in tiers(stub) and info(stub, "fixed").locked)
    stub.Demote(name="cold")
    declare(host, **models, last=("c", "start"))
    assert eventually(lambda: "last" in tiers(stub))
    assert tiers(stub)["cold"] == DISK
    host.daemon.kill()
    assert not info(host.start(declare(host)), "fixed").locked
