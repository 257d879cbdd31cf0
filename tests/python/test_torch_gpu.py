"""Models on a real GPU. The largest test needs 40 GB there, and 12 GB of disk."""

import contextlib
import hashlib
from pathlib import Path

import pytest
from support import MIB, Program

import gpumemd

if not Path("/dev/nvidiactl").exists():
    pytest.skip("needs an NVIDIA GPU", allow_module_level=True)
torch = pytest.importorskip("torch")
shared = pytest.importorskip("gpumemd.torch")
nn = torch.nn

pytestmark = pytest.mark.gpumemd(backend="cuda")

WORKER = """
    import hashlib, torch, gpumemd.torch
    from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM
    torch.zeros(1, device="cuda")
    input()
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(sys.argv[1]))
    gpumemd.torch.attach(model, gpumemd.connect().open("m"))
    print(torch.cuda.memory_reserved())
    for _ in sys.stdin:
        logits = model(torch.arange(64, device="cuda")[None]).logits
        print(hashlib.sha256(logits.float().cpu().numpy()).hexdigest())
"""


@torch.no_grad()
def digest(model):
    logits = model(torch.arange(64, device="cuda")[None]).logits
    assert logits.isfinite().all()
    assert logits.std() > 0
    return hashlib.sha256(logits.float().cpu().numpy()).hexdigest()


def size_of(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def held(client):
    return client.usage().devices["cuda:0"].reserved_bytes


def stack(layers, width):
    return nn.Sequential(*(nn.Linear(width, width, device="cuda") for _ in range(layers)))


def publish_and_find_peak(client, name, model):
    """As a multiple of the model's size. It is highest just when a piece has been allocated."""
    torch.cuda.empty_cache()
    allocate, peaks = shared._publish.allocate, []

    def in_use():
        return torch.cuda.memory_reserved() + held(client)

    def watched(*arguments, **options):
        buffer = allocate(*arguments, **options)
        peaks.append(in_use())
        return buffer

    others = in_use() - size_of(model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shared._publish, "allocate", watched)
        shared.publish(client, name, model)
    peak = (max(peaks) - others) / size_of(model)
    print(f"publishing {size_of(model) / 1e9:.2f} GB took at most {peak:.3f} times that")
    return peak


def test_workers_share_ten_gigabytes_and_a_killed_one_is_replaced(daemon, client):
    transformers = pytest.importorskip("transformers")
    if client.list_devices()[0].free_bytes < 40e9:
        pytest.skip("needs 40 GB free on the GPU")
    folder, kind = daemon.model_root, transformers.AutoModelForCausalLM

    def answer(worker):
        worker.tell()
        return worker.read()

    with contextlib.ExitStack() as running:
        first, second, replacement = (
            running.enter_context(Program(WORKER, folder, address=daemon.address)) for _ in range(3)
        )
        config = transformers.LlamaConfig(num_hidden_layers=24, dtype="bfloat16")
        with torch.device("cuda"):
            kind.from_config(config).save_pretrained(folder, max_shard_size="3GB")
        torch.cuda.empty_cache()
        reference = kind.from_pretrained(folder, device_map="cuda")
        size = size_of(reference)
        assert size > 10e9
        # transformers loads all into one allocation, which is the hard case.
        peak = publish_and_find_peak(client, "published", reference)
        published = digest(reference)
        del reference
        client.unpublish("published")
        expected = digest(kind.from_pretrained(folder, device_map="cuda"))
        torch.cuda.empty_cache()

        client.load("m", folder)
        for worker in (first, second):
            assert int(answer(worker)) < 8 * MIB
            assert answer(worker) == expected
        first.process.kill()
        assert int(answer(replacement)) < 8 * MIB
        assert answer(replacement) == answer(second) == expected
        assert size <= held(client) <= 1.01 * size
        client.unpublish("m")
    assert published == expected
    assert peak < 1.2


@pytest.mark.parametrize("allocations", ["many", "one"])
def test_publishing_needs_little_more_than_the_models_memory(client, allocations):
    tokens = torch.randn(4, 4096, device="cuda")
    stack(1, 4096)(tokens)  # cuBLAS takes its workspace, for good.
    torch.cuda.empty_cache()
    if allocations == "one":
        torch.empty(8200 * MIB, dtype=torch.uint8, device="cuda")  # Stays in PyTorch's cache.
    model = stack(128, 4096)
    with torch.no_grad():
        expected = model(tokens)
    assert publish_and_find_peak(client, "m", model) < 1.15
    assert held(client) <= 1.01 * size_of(model)
    client.unpublish("m")
    assert torch.cuda.memory_reserved() < 0.05 * size_of(model)
    assert model(tokens).equal(expected)


@pytest.mark.gpumemd(memory_limit="600MiB")
def test_a_failure_midway_leaves_a_working_model(client):
    model, tokens = stack(16, 4096), torch.randn(4, 4096, device="cuda")
    expected = model(tokens).tolist()
    with pytest.raises(gpumemd.OutOfMemoryError):
        shared.publish(client, "m", model)
    assert client.usage().used_bytes == 0
    assert model(tokens).tolist() == expected
    model[0].weight.data.zero_()
    torch.cuda.synchronize()


def test_a_cuda_graph_survives_sleep_a_move_to_the_host_and_a_new_version(client):
    model, newer, tokens = stack(8, 4096), stack(8, 4096), torch.randn(4, 4096, device="cuda")
    with torch.no_grad():
        expected, expected_of_newer = model(tokens), newer(tokens)
    weights = shared.publish(client, "m", model)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = model(tokens)

    def replay():
        output.zero_()
        graph.replay()
        return output

    assert replay().equal(expected)
    graph.replay()  # Sleep must wait for it.
    weights.sleep()
    client.move("m", "cpu")
    assert client.usage().devices["cuda:0"].used_bytes == 0
    with pytest.raises(gpumemd.LayoutMismatchError, match="move it back"):
        weights.wake()
    client.move("m")
    weights.wake()
    assert replay().equal(expected)

    shared.publish(client, "m", newer)
    weights.wake()
    assert replay().equal(expected_of_newer)
    shared.publish(client, "m", stack(1, 8))
    with pytest.raises(gpumemd.LayoutMismatchError):
        weights.wake()
    assert replay().equal(expected_of_newer)
    client.unpublish("m")


def test_host_tensors_go_to_the_gpu_with_their_aliases_and_dtypes(client):
    base = torch.arange(64.0).reshape(8, 8).bfloat16()
    tensors = {"base": base, "view": base.T[1:], "fp8": base.to(torch.float8_e4m3fn)}
    tensors |= {"own": base.cuda(), "empty": torch.empty(0, 2)}
    expected = {name: (t.dtype, t.stride(), t.tolist()) for name, t in tensors.items()}
    shared.publish(client, "m", tensors, device="cuda")
    weights = shared.state_dict(client.open("m"), private="own")
    client.unpublish("m")
    for seen in (tensors, weights):
        assert {name: (t.dtype, t.stride(), t.tolist()) for name, t in seen.items()} == expected
        assert all(tensor.is_cuda for tensor in seen.values())
        assert seen["view"].untyped_storage() is seen["base"].untyped_storage()
    assert weights["own"].zero_().sum() == 0


@pytest.mark.gpumemd(allow_leaks=True)
@pytest.mark.parametrize("architecture", ["llama", "mixtral", "t5", "resnet"])
@pytest.mark.parametrize("named", [False, True], ids=["folder", "name"])
def test_from_pretrained_equals_the_framework_and_the_gpu_holds_one_copy(
    daemon, client, architecture, named
):
    models = pytest.importorskip("models")
    source = folder = models.saved(daemon.model_root, architecture, torch.float16)
    if named:
        client.load(source := "m", folder)
    workers = [shared.from_pretrained(source) for _ in range(2)]
    expected = type(workers[0]).from_pretrained(folder, device_map="cuda")
    for model in workers:
        models.assert_same(model, expected)
        assert all(map(models.is_shared, model.parameters()))
    [size] = filter(None, (bundle.resident_bytes.get("cuda:0") for bundle in client.list()))
    assert client.usage().devices["cuda:0"].used_bytes == size


@pytest.mark.gpumemd(allow_leaks=True)
def test_a_model_that_is_compiled_into_cuda_graphs_sleeps_and_follows_pushes(client):
    models = pytest.importorskip("models")
    shared.push(client, "m", first := models.tiny().cuda())
    model, tokens = shared.from_pretrained("m"), models.TOKENS.cuda()
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)

    @torch.no_grad()
    def assert_answers_as(expected):
        for _ in range(3):
            logits = compiled(tokens, use_cache=False).logits
            torch.testing.assert_close(logits, models.run(expected), atol=1e-4, rtol=1e-4)

    assert_answers_as(first)
    weights = shared.weights_of(compiled)
    weights.sleep()
    with pytest.raises(RuntimeError, match="asleep"):
        assert_answers_as(first)
    shared.push(client, "m", newer := models.tiny().cuda())
    weights.wake()
    assert_answers_as(newer)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == 0
