"""`vllm serve`, with its engine core and workers in processes of their own."""

import concurrent.futures
import os
import re
import shutil
import signal
import time

import pytest
from servers import Vllm, wait_until
from tiny_models import ON_GPU, greedy_tokens, make, save, weights_in

import gpumemd
import gpumemd.torch


def count(text, *servers):
    return sum(server.log().count(text) for server in servers)


def has_version(server, info):
    return str(info.version) in str(server.call("/weight_info")[1])


@pytest.mark.gpumemd(keeper=True)
def test_a_pair_builds_once_follows_a_trainer_and_fails_over(daemon, client, tmp_path):
    model = save(tmp_path / "tiny", tie_word_embeddings=True)
    options = {"model_loader_extra_config": {"follow": "policy", "standby": "pair"}}
    began = time.monotonic()
    with Vllm(model, **options) as first, Vllm(model, **options) as second:
        pair = first.await_health(), second.await_health()
        standby, active = sorted(pair, key=Vllm.is_ready)
        assert (active.is_ready(), standby.is_ready()) == (True, False)
        assert active.tokens() == greedy_tokens(model)
        assert (count("Published", *pair), count("Attached", *pair)) == (1, 2)
        assert standby.complete()[0] == 503
        standby.call("/resume", {})
        standby.call("/wake_up", {})
        assert not standby.is_ready()

        wait_until(lambda: count("The daemon has no policy", *pair) == 2)

        # The prompt is in the prefix cache by now, which would give other tokens.
        for seed in (1, 2):
            trained = make(seed=seed, tie_word_embeddings=True)
            pushed = gpumemd.torch.push(client, "policy", trained)
            wait_until(lambda pushed=pushed: all(has_version(each, pushed) for each in pair))
            assert active.tokens() == greedy_tokens(trained)
        assert count("Published", *pair) == 3
        took = re.findall(r"Loading weights took ([\d.]+)", first.log() + second.log())
        assert 0 <= max(map(float, took)) <= time.monotonic() - began

        assert len(weights_in(client)) == 1
        assert active.call("/weight_checker", {"action": "reset"})[0] == 500
        partial = trained.state_dict()
        del partial["model.layers.1.self_attn.k_proj.weight"]
        client.publish("policy", partial)
        wait_until(lambda: count("Cannot follow policy", *pair) == 2)
        assert active.tokens() == greedy_tokens(trained)

        # While the active one is stopped, only its lock tells the next daemon's clients of it.
        os.killpg(active.process.pid, signal.SIGSTOP)
        daemon.restart()
        for _ in range(3):
            with daemon.connect() as rival, rival.claim("active/pair"):
                assert not standby.is_ready()
        os.killpg(active.process.pid, signal.SIGCONT)
        assert active.tokens() == greedy_tokens(trained)
        assert not standby.is_ready()

        active.process.kill()  # Only the front end.
        wait_until(standby.is_ready)
        assert standby.tokens() == greedy_tokens(trained)


@pytest.mark.skipif(ON_GPU, reason="two ranks would need two GPUs")
@pytest.mark.parametrize("parallelism", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_each_rank_has_a_bundle(parallelism, client, tmp_path):
    model, newer = save(tmp_path / "tiny"), save(tmp_path / "newer", seed=1)
    settings = {parallelism: 2, "model_loader_extra_config": {"follow": "next"}}
    with Vllm(model, **settings) as server, concurrent.futures.ThreadPoolExecutor() as threads:
        assert server.await_health().tokens() == greedy_tokens(model)
        assert [name.split("-")[2] for name in weights_in(client)] == ["rank0of2", "rank1of2"]
        requests = [threads.submit(server.tokens) for _ in range(8)]
        loaded = client.load("next", newer, upload=True).bundle
        wait_until(lambda: has_version(server, loaded))
        assert server.tokens() == greedy_tokens(newer)
        assert {len(request.result()) for request in requests} == {8}


@pytest.mark.skipif(not ON_GPU and "CI" in os.environ, reason="compiling is too slow without a GPU")
def test_a_new_container_compiles_nothing(daemon, tmp_path):
    model, caches = save(tmp_path / "tiny"), tmp_path / "caches"
    names = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "VLLM_CACHE_ROOT")
    environment = {name: str(caches / name) for name in names}

    def kernels():
        built = (path for path in caches.rglob("*") if path.suffix in (".cubin", ".so"))
        return {path: round(path.stat().st_mtime, 3) for path in built}

    with Vllm(model, environment, enforce_eager=False) as first:
        assert first.await_health().tokens() == greedy_tokens(model)
    assert (compiled := kernels())
    shutil.rmtree(caches)
    with Vllm(model, environment, enforce_eager=False) as second:
        assert second.await_health().tokens() == greedy_tokens(model)
    assert kernels() == compiled
