"""Names that track another daemon's."""

import signal

import pytest
from control import Control
from peer_hosts import IMPATIENT, changed, make_network, on_every_backend
from programs import eventually, fails, run
from secured import scrape
from tiered_host import save, weights


@pytest.fixture
def network(request, short_path):
    yield from make_network(request, short_path)


@pytest.fixture
def origin(network):
    node = network.node().start()
    node.publish(weights(1))
    return node


def arrives(origin, follower, seed, name="m"):
    origin.publish(weights(seed))
    return eventually(lambda: follower.has(weights(seed), name))


def failing(node):
    return scrape(node.daemon.addresses[-1])["gpumemd_failing_models"]


@on_every_backend
def test_a_follower_gets_each_version_as_differences(network):
    origin, proxy, follower = network.pair()
    Control(follower.unix)("load", "m", proxy.url, "--follow")
    data = network.model
    assert follower.has(data)
    assert (follower.info().follows, origin.info().follows) == (True, False)
    for step in range(2):
        version, before = follower.info().version, proxy.sent
        origin.publish(data := changed(data, step))
        follower.stub.WaitForVersion(name="m", after_version=version, wait_ms=20_000)
        assert follower.has(data)
        assert proxy.sent - before <= 0.05 * network.size
    assert origin.empties()
    assert follower.empties()


def test_a_chain_of_followers_ends_on_the_last_of_many_versions(network, origin):
    middle = network.node().start(origin.root)
    last = network.node().start(middle.root, "--cpu-devices=2")
    middle.load(origin.url, follow=True)
    last.load(middle.url, "other", follow=True, device="cpu:1")
    for seed in range(2, 9):
        origin.publish(weights(seed))
    assert arrives(origin, last, 9, "other")
    assert list(last.info("other").resident_bytes) == ["cpu:1"]
    assert all(node.settles_at(len(weights(9))) for node in (origin, middle, last))


def test_a_follower_keeps_its_version_while_the_origin_is_down_or_lacks_the_name(network, origin):
    follower = network.node().start(origin.root, IMPATIENT, "--metrics-listen=127.0.0.1:0")
    version = follower.load(origin.url, follow=True).bundle.version
    origin.kill()
    assert eventually(lambda: failing(follower) == 1)
    assert (follower.info().version, follower.info().follows) == (version, True)
    assert arrives(origin.restart(), follower, 2)
    assert eventually(lambda: failing(follower) == 0)

    origin.stub.Unpublish(name="m")
    assert follower.has(weights(2))
    assert arrives(origin, follower, 3)


@pytest.mark.parametrize("memory", ["the keeper", "the state folder"])
def test_following_outlives_a_restart_of_the_follower(network, origin, memory):
    follower = network.node()
    if memory == "the keeper":
        follower.start_keeper()
    flags = [follower.state] if memory == "the state folder" else []
    follower.start(origin.root, "--cpu-devices=2", *flags)
    follower.load(origin.url, follow=True, device="cpu:1")
    assert eventually(lambda: follower.info().kept or follower.info().durable)
    assert follower.restart().info().follows
    assert arrives(origin, follower, 2)

    follower.kill()
    origin.publish(weights(3))
    follower.restart()
    assert eventually(lambda: follower.has(weights(3)))
    assert list(follower.info().resident_bytes) == ["cpu:1"]


def test_following_can_begin_on_a_copy_that_is_already_there(network, origin):
    follower = network.node()
    follower.start_keeper()
    follower.start(origin.root).load(origin.url)
    assert follower.load(origin.url, follow=True).bundle.follows
    assert follower.restart().info().follows
    assert arrives(origin, follower, 2)


def test_removing_or_replacing_a_name_ends_following_for_good(network, origin):
    follower = network.node()
    follower.start_keeper()
    follower.start(origin.root, f"--model-root={network.folder}")
    for name in "removed", "published", "loaded", "copied", "witness":
        follower.load(origin.url, name, follow=True)
    follower.stub.Unpublish(name="removed")
    follower.publish(weights(1), "published")
    save(network.folder / "m.safetensors", weights(1))
    follower.load("m.safetensors", "loaded")
    origin.publish(weights(1), "mirror")
    follower.load(origin.url + "irror", "copied")
    for seeds in (2, 3), (4, 5):
        assert all(arrives(origin, follower, seed, "witness") for seed in seeds)
        following = {bundle.name: bundle.follows for bundle in follower.stub.List().bundles}
        assert following == {"published": False, "loaded": False, "copied": False, "witness": True}
        assert all(follower.has(weights(1), name) for name in ("published", "loaded", "copied"))
        follower.restart()


@pytest.mark.parametrize("end", ["removed", "published"])
def test_a_copy_in_progress_does_not_undo_the_end_of_following(network, end):
    origin, proxy, follower = network.pair()
    follower.load(proxy.url, follow=True)
    proxy.arm("hold")
    origin.publish(weights(2, network.size))
    assert proxy.struck.wait(20)
    if end == "removed":
        follower.stub.Unpublish(name="m")
    else:
        follower.publish(weights(3))
    proxy.release()
    assert follower.settles_at(0 if end == "removed" else len(weights(3)))
    assert follower.info() is None if end == "removed" else follower.has(weights(3))


def test_a_follower_whose_root_has_gone_stops_copying(network, origin):
    follower = network.node()
    follower.start_keeper()
    follower.start(origin.root).load(origin.url, follow=True)
    follower.kill()
    origin.publish(weights(2))
    follower.start("--metrics-listen=127.0.0.1:0")
    assert eventually(lambda: failing(follower) == 1)
    assert follower.has(weights(1))


def test_a_declared_model_follows_an_origin_that_starts_later(network):
    origin, follower, config = network.node(), network.node(), network.folder / "config"
    table = f'[[model]]\nname = "m"\nsource = "{origin.url}"\nload = "start"\nfollow = true\n'
    config.write_text(table)
    follower.start(f"--config={config}", IMPATIENT, "--metrics-listen=127.0.0.1:0")
    assert eventually(lambda: failing(follower) == 1)
    origin.start()
    assert all(arrives(origin, follower, seed) for seed in (1, 2))
    assert follower.info().follows
    assert eventually(lambda: failing(follower) == 0)

    config.write_text("")
    follower.daemon.process.send_signal(signal.SIGHUP)
    assert eventually(lambda: follower.info() is None)
    assert follower.settles_at(0)


def test_only_another_daemons_name_can_be_followed(network, origin):
    save(network.folder / "m.safetensors", weights(1))
    node = network.node().start(f"--model-root={network.folder}", origin.root)
    with fails("INVALID_ARGUMENT", "gpumemd://"):
        node.load("m.safetensors", follow=True)
    with fails("UNKNOWN_BUNDLE"):
        node.load(origin.url + "issing", follow=True)
    assert node.info() is None

    config = network.folder / "config"
    config.write_text('[[model]]\nname = "m"\nsource = "m.safetensors"\nfollow = true\n')
    flags = ["--backend=cpu", "--listen=127.0.0.1:0", "--keeper=none", f"--config={config}"]
    result = run("gpumemd", *flags, text=True)
    assert result.returncode == 2
    assert "gpumemd://" in result.stderr


def test_added_metadata_stays_and_the_origins_is_never_stale(network):
    origin, copier = network.node().start(), network.node()

    def step(number):
        origin.publish(
            weights(number), metadata={"step": str(number)}, durability="DURABILITY_NONE"
        )

    def metadata(name):
        return dict(next(iter(copier.stub.Open(name=name))).metadata)

    step(1)
    copier.start(origin.root, copier.state)
    copier.load(origin.url, "copied", metadata={"by": "me"})
    copier.load(origin.url, "followed", metadata={"by": "me"}, follow=True)
    copier.kill()
    step(2)
    copier.restart()
    for name in ("copied", "followed"):
        assert copier.has(weights(2), name)
        assert metadata(name) == {"step": "2", "by": "me"}


def test_a_follower_keeps_the_last_version_on_its_disk_until_a_later_is(network, origin):
    follower = network.node()
    follower.start(origin.root, follower.state).load(origin.url, follow=True)
    assert eventually(lambda: follower.info().durable)
    origin.publish(weights(2), durability="DURABILITY_NONE")
    assert eventually(lambda: follower.has(weights(2)))
    origin.kill()
    assert follower.restart().has(weights(1))
    assert arrives(origin.restart(), follower, 3)
