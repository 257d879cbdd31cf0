"""SGLang's server."""

import signal

import pytest
from servers import Sglang
from tiny_models import greedy_tokens, make, save, weights_in

import gpumemd
import gpumemd.torch


@pytest.mark.gpumemd(keeper=True)
def test_a_restart_attaches_and_takes_new_weights(daemon, client, tmp_path):
    model, newer = (
        save(tmp_path / name, seed=seed, tie_word_embeddings=True)
        for seed, name in enumerate(["tiny", "newer"])
    )
    with Sglang(model) as first:
        assert first.await_health().tokens() == greedy_tokens(model)
        daemon.stop(signal.SIGKILL)
        assert first.tokens() == greedy_tokens(model)
    daemon.start()
    (name,) = weights_in(client)
    assert name.startswith("pretrained/tiny:sglang-float32-cpu")

    with Sglang(model, max_running_requests=2) as server:
        assert server.await_health().tokens() == greedy_tokens(model)
        assert "Published" not in server.log()
        assert list(weights_in(client)) == [name]

        assert server.call("/release_memory_occupation", {"tags": ["weights"]})[0] == 200
        assert "Attached" in server.log()
        assert server.call("/resume_memory_occupation", {"tags": ["weights"]})[0] == 200
        assert server.tokens() == greedy_tokens(model)

        assert "cannot be changed in place" in str(
            server.call("/weights_checker", {"action": "reset_tensors"})
        )
        assert server.call("/update_weights_from_disk", {"model_path": "gpumemd:none"})[0] == 400
        assert server.tokens() == greedy_tokens(model)
        assert server.call("/update_weights_from_disk", {"model_path": newer})[0] == 200
        assert server.tokens() == greedy_tokens(newer)
        gpumemd.torch.push(client, "policy", trained := make(seed=2, tie_word_embeddings=True))
        assert server.call("/update_weights_from_disk", {"model_path": "gpumemd:policy"})[0] == 200
        assert server.tokens() == greedy_tokens(trained)


def test_another_fine_tune_of_one_shape_gets_its_own_weights(client, tmp_path):
    for seed in (1, 2):
        model = save(tmp_path / f"{seed}/tiny", "llama", seed)
        with Sglang(model) as server:
            assert server.await_health().tokens() == greedy_tokens(model)
    assert len(weights_in(client)) == 2
