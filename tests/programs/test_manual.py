"""What the manual tells users to do, run from its own text."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from programs import BIN, ROOT, SANITIZED, Daemon, eventually
from safetensors.numpy import load_file, save_file

PAGES = [
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    *sorted(str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md")),
]
PAGES_RUN_WHOLE = {
    "docs/cpp.md": "tests/conformance",
    "docs/performance.md": "by hand; needs a GPU",
    "docs/protocol.md": "test_the_grpcurl_walk_through",
    "docs/python.md": "tests/python",
}

# An example goes by its page and some words of its own. `runs` adds to this.
RUN_HERE = []
ENGINES = "tests/engines, with the same flags and tiny models"
DOCKER = "nothing, as it needs Docker; scripts/check-deployment uses buildah"
RUN_ELSEWHERE = {
    ("README.md", "scripts/test"): "CI; scripts/demo is run below, short of building",
    ("README.md", "vllm serve"): ENGINES,
    ("CONTRIBUTING.md", "--gtest_filter"): "CI, which runs those tests among the others",
    ("docs/deployment.md", "scripts/package"): "scripts/check-deployment packages; needs root",
    ("docs/deployment.md", "sudo apt install"): "scripts/check-deployment systemd; needs root",
    ("docs/deployment.md", "systemctl --user"): "scripts/check-deployment systemd; needs root",
    ("docs/deployment.md", "--cascade=orphan"): "scripts/check-deployment kubernetes",
    ("docs/deployment.md", "docker build"): DOCKER,
    ("docs/deployment.md", "docker compose"): DOCKER,
    ("docs/guides/cluster.md", "helm upgrade"): "scripts/check-deployment kubernetes",
    ("docs/guides/engines.md", "sglang.launch_server"): ENGINES,
    ("docs/guides/engines.md", "standby"): ENGINES,
    ("docs/guides/engines.md", "docker compose"): "nothing, as it needs the engines' images",
    ("docs/guides/share-a-model.md", "ddpm"): "tests/python",
    ("docs/guides/share-a-model.md", "AutoTokenizer"): "tests/python",
    ("docs/guides/share-a-model.md", "LoraConfig"): "tests/python",
    ("docs/guides/share-a-model.md", "meta_parameters"): "tests/python",
    ("docs/guides/testing.md", "libgtest-dev"): "built below, against an install; apt needs root",
    ("docs/guides/trainer.md", "vllm serve"): ENGINES,
}

# The tests' Python has the packages already, so these stand in for pip and `python3 -m venv DIR`.
NO_INSTALLS = 'pip() { :; }; python3() { mkdir -p "$3/bin" && touch "$3/bin/activate"; }'
# Not beneath a terminal's own home, so that each model is downloaded once.
HF_HOME = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))


def blocks(page, language="sh|bash|python"):
    return re.findall(f"```(?:{language})\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def example(page, words):
    found = [block for block in blocks(page) if words in block]
    assert len(found) == 1, f"{len(found)} examples of {page} have {words!r}"
    return found[0]


def runs(page, *names):
    """Gives a test the examples with these words, as `examples`."""
    named = [(page, words) for words in names]
    RUN_HERE.extend(named)
    return pytest.mark.parametrize("examples", [named], indirect=True, ids=[page])


@pytest.fixture
def examples(request):
    return [example(*name) for name in request.param]


def shell(script, **environment):
    command = ["bash", "-euo", "pipefail", "-c", script]
    return subprocess.check_output(command, text=True, env=os.environ | environment)


class Terminal:
    """One user's shell, which keeps its variables and background jobs from script to script."""

    def __init__(self, home):
        self.home = home
        path = f"{BIN}:{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.process = subprocess.Popen(
            ["bash", "-euo", "pipefail"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=home,
            env=os.environ | {"HOME": str(home), "HF_HOME": HF_HOME, "PATH": path},
            start_new_session=True,
        )
        # Background jobs keep the output open, so a failure must be reported in it.
        self.run(f"trap 'echo @failed' EXIT; export GPUMEMD_ADDRESS=unix:{home}/gpumemd.sock")
        self.run(NO_INSTALLS)

    def run(self, script):
        """Returns what has been printed by its end."""
        print(f"{{\n{script}\n}} </dev/null; echo @done", file=self.process.stdin, flush=True)
        printed = ""
        while not printed.endswith("@done\n"):
            printed += self.process.stdout.readline()
            assert "@failed" not in printed, printed
        return printed.removesuffix("@done\n")

    def python(self, code):
        (self.home / "example.py").write_text(code)
        return self.run("python example.py")

    def start_python(self, code):
        """Runs it in the background, as `worker.py`. Returns a function that gives its output."""
        (self.home / "worker.py").write_text(code)
        self.run("touch worker.log; python worker.py >worker.log &")
        return (self.home / "worker.log").read_text

    def sees_a_kept_bundle(self):
        return " yes " in self.run("gpumemctl ls")


@pytest.fixture
def terminal(short_path):
    terminal = Terminal(short_path)
    with terminal.process:
        yield terminal
        # Not SIGKILL at first, which the daemons' own keepers would outlive.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(terminal.process.pid, signal.SIGTERM)
            terminal.process.wait()
            eventually(lambda: os.killpg(terminal.process.pid, 0), 5)
            os.killpg(terminal.process.pid, signal.SIGKILL)


@pytest.fixture(scope="session")
def hub():
    try:
        url = "https://huggingface.co/distilbert/distilgpt2/resolve/main/config.json"
        urllib.request.urlopen(url, timeout=60).close()
    except OSError as error:
        pytest.skip(f"Hugging Face is out of reach: {error}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        return str(unused.getsockname()[1])


def on_loopback(port, scripts):
    """The tests listen on no other address; test_tls.py shows that the flags suffice for any."""
    return [script.replace("0.0.0.0", "127.0.0.1").replace("7447", port) for script in scripts]


def write_model(folder, layers):
    folder.mkdir(parents=True)
    tensors = {f"layer{i}": np.full((4, 4), i, np.float32) for i in range(layers)}
    save_file(tensors, folder / "model.safetensors")
    return folder / "model.safetensors"


def write_tiny_llama(folder):
    """Without transformers, which takes seconds to import."""
    folder.mkdir(parents=True)
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "float16"}
    config |= dict.fromkeys(["hidden_size", "intermediate_size", "vocab_size"], 8)
    config |= dict.fromkeys(["num_attention_heads", "num_hidden_layers"], 1)
    (folder / "config.json").write_text(json.dumps(config))
    layer = "model.layers.0"
    matrices = ["lm_head", "model.embed_tokens", *(f"{layer}.self_attn.{x}_proj" for x in "qkvo")]
    matrices += [f"{layer}.mlp.{x}_proj" for x in ("gate", "up", "down")]
    norms = ["model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    shapes = dict.fromkeys(matrices, (8, 8)) | dict.fromkeys(norms, 8)
    random = np.random.default_rng(0).standard_normal
    tensors = {f"{name}.weight": random(shape).astype(np.float16) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize("page", [page for page in PAGES if page not in PAGES_RUN_WHOLE])
def test_every_example_is_run_or_listed_with_the_reason(page):
    known = [example(*name) for name in [*RUN_HERE, *RUN_ELSEWHERE] if name[0] == page]
    assert [block for block in blocks(page) if block not in known] == []


def test_links_lead_to_files_and_headings():
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    for page in (ROOT / name for name in PAGES):
        prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / (file or page.name)
            assert target.exists(), f"{page.name} links to {file}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {file}#{anchor}"


@runs("README.md", "from_pretrained")
def test_the_first_steps_give_an_answer(hub, terminal, examples):
    assert re.search(r"Paris.*\npretrained/HuggingFaceTB/", terminal.run(*examples), re.DOTALL)


@runs("docs/guides/engines.md", "pip install")
def test_a_daemon_starts_for_an_engine(terminal, examples):
    assert terminal.run(*examples).endswith("SERVING\n")


@runs("docs/guides/share-a-model.md", "pip install")
def test_a_daemon_starts_for_workers(terminal, examples):
    assert terminal.run(*examples).endswith("SERVING\n")


@runs("docs/guides/many-models.md", "pip install", ".use()", "gpumemctl ls", "gateway.py")
def test_three_models_take_turns_and_outlive_a_reboot(hub, terminal, examples):
    start, take_turns, start_again, serve = examples

    def listed(field):
        bundles = json.loads(terminal.run("gpumemctl ls --json"))
        return [bundle.get(field) for bundle in bundles]

    terminal.run(start + "daemon=$!")
    assert terminal.python(take_turns).count(" tensor(") == 3
    assert any(int(count or 0) for count in listed("evictions"))
    assert eventually(lambda: all(listed("durable")), 60)
    versions = listed("version")
    terminal.run("kill $daemon; wait $daemon")

    terminal.run(start_again)
    (terminal.home / "examples").symlink_to(ROOT / "examples")
    assert "Paris" in terminal.run(serve.replace("8000", free_port()))
    assert listed("version") == versions


@runs("docs/guides/trainer.md", "pip install", "optimizer", "weights.wake()", "server.sock")
def test_a_worker_follows_a_trainer_on_another_daemon(terminal, examples):
    write_tiny_llama(terminal.home / "HuggingFaceTB/SmolLM2-135M-Instruct")  # Training is slow.
    start, train, follow, copy = on_loopback(free_port(), examples)
    start = start.replace("hf://", "$HOME/")
    terminal.run(start + "origin=$GPUMEMD_ADDRESS")
    digest = terminal.run(copy).split()[-1]
    assert terminal.run("gpumemctl -a $origin digest policy") == f"{digest}\n"

    printed = terminal.start_python(follow)
    terminal.run("GPUMEMD_ADDRESS=$origin")
    terminal.python(train)
    assert eventually(lambda: printed().endswith("serving step 2\n"), 60)
    assert terminal.run("gpumemctl digest policy") != f"{digest}\n"


@runs("docs/guides/trainer.md", "--peer-token-file")
def test_a_daemon_follows_a_secured_one(terminal, examples):
    secure = example("docs/guides/remote.md", "openssl req")
    secure, follow = on_loopback(port := free_port(), [secure, *examples])
    terminal.run("HOST=localhost\n" + secure)
    origin = f"gpumemctl -a localhost:{port} --ca server.crt --token-file client.token"
    terminal.run(f"{origin} health --wait; echo one | {origin} put policy -")
    terminal.run(follow)
    terminal.run(f"echo two | {origin} put policy -")
    assert eventually(lambda: terminal.run("gpumemctl get policy -") == "two\n")


@runs("docs/guides/cluster.md", "openssl req", "wait_for_version")
def test_peers_share_a_download_and_a_worker_follows_a_rollout(hub, terminal, examples):
    certify, follow = examples
    terminal.run("NODES=localhost\n" + certify)
    first_port, metrics = free_port(), f"127.0.0.1:{free_port()}"

    def start(node, port, flags=""):
        (config,) = on_loopback(port, blocks("docs/guides/cluster.md", "toml"))
        config = config.replace(f"gpus.example.org:{port}", f"localhost:{first_port}")
        config = re.sub(
            r"/run/gpumemd(-keeper)?|/var/lib/gpumemd", f"{terminal.home}/{node}", config
        )
        (terminal.home / f"{node}.toml").write_text(config.replace("/etc/gpumemd/", ""))
        terminal.run(f"GPUMEMD_ADDRESS=unix:$HOME/{node}/gpumemd.sock")
        terminal.run(f"gpumemd --config {node}.toml {flags} & daemon=$!; gpumemctl health --wait")
        terminal.run("gpumemctl wait chat --timeout 300")

    for node in ("first", "second"):
        terminal.run(f"gpumemd-keeper --listen $HOME/{node}/keeper.sock &")
    start("first", first_port)
    start("second", free_port(), f"--metrics-listen {metrics}")
    assert re.search(r'"from_peer".*} [1-9]', terminal.run(f"curl -s {metrics}/metrics"))
    assert eventually(terminal.sees_a_kept_bundle)

    printed = terminal.start_python(follow)
    assert eventually(lambda: printed().startswith("serving 272 tensors from hf://"))
    terminal.run("kill $daemon; wait $daemon")
    start("second", free_port())
    tuned, config = write_model(terminal.home / "tuned", layers=3), terminal.home / "second.toml"
    config.write_text(re.sub(r'hf://[^"]*', str(tuned), config.read_text()))
    assert eventually(lambda: printed().splitlines()[1:] == [f"serving 3 tensors from {tuned}"])
    assert "worker.py" in terminal.run("gpumemctl show chat")


@runs("docs/guides/remote.md", "openssl req", "GPUMEMD_CA", "retain")
def test_from_nothing_to_a_secured_remote_client(terminal, examples):
    serve, use, hand_over = on_loopback(free_port(), examples)
    terminal.run("HOST=localhost\n" + serve)
    assert terminal.run(use).endswith("\nhello\n")
    terminal.python(hand_over)

    terminal.run("echo another > client.token")
    assert terminal.run("gpumemctl ls || echo $?") == "7\n"


@runs("docs/guides/testing.md", "import pytest", "pip install")
def test_a_new_project_is_tested_with_pytest(terminal, examples):
    tests, run = examples
    (terminal.home / "test_cache.py").write_text(tests)
    assert "3 passed" in terminal.run(run)


@runs("docs/cli.md", "gpumemctl load")
def test_a_checkpoint_goes_in_and_out(terminal, examples):
    file = write_model(terminal.home / "Llama-3.1-8B", layers=2)
    terminal.run("gpumemd --model-root ~ & gpumemctl health --wait")
    assert "layer1" in terminal.run(*examples)
    np.testing.assert_equal(load_file(terminal.home / "out.safetensors"), load_file(file))


@runs("docs/loading.md", "hf://distilbert")
def test_models_come_from_a_folder_and_the_hub(hub, terminal, examples):
    write_model(terminal.home / "models/Llama-3.1-8B", layers=2)
    assert re.search(r" 2 tensor\(s\).* 82 tensor\(s\)", terminal.run(*examples), re.DOTALL)


@runs("docs/daemon.md", "--memory-limit")
def test_a_daemon_starts_in_the_background(terminal, examples):
    assert re.search(r"SERVING\n.*\ncpu:0 ", terminal.run(*examples), re.DOTALL)


@runs("docs/restarts.md", "kill -KILL")
def test_a_bundle_outlives_a_crash(terminal, examples):
    assert terminal.run(*examples).endswith("\nhello\n")


@runs("docs/restarts.md", "gpumemd-keeper &")
def test_a_bundle_outlives_a_stop(terminal, examples):
    assert terminal.run(*examples).endswith("\nhello\n")


@runs("docs/gpus.md", "--backend vulkan", "export_to_vulkan")
def test_a_buffer_of_a_vulkan_device_is_exported(terminal, examples):
    assert "vulkan:0" in terminal.run(examples[0])
    assert terminal.python(examples[1]).endswith("7 bytes at 0 of an allocation of 2097152\n")


@runs("docs/restarts.md", "reconnect")
def test_an_upload_is_repeated_after_its_lease_has_ended(terminal, examples):
    terminal.run(f"GPUMEMD_ADDRESS=127.0.0.1:{free_port()}; gpumemd & gpumemctl health --wait")
    again = """
import subprocess, numpy
subprocess.run(["gpumemctl", "end-lease", str(client.list_leases()[0].id)], check=True)
print(upload(numpy.arange(12.0)).numpy().sum())"""
    assert terminal.python(examples[0] + again).endswith("66.0\n")


def test_the_grpcurl_walk_through(cpu_daemon):
    if not shutil.which("grpcurl"):
        pytest.skip("grpcurl is not installed")
    output = shell("".join(blocks("docs/protocol.md", "sh")), ADDRESS=cpu_daemon.tcp)
    assert "gpumemd.v1.DaemonService" in output
    assert "SERVING" in output
    assert "hello!!!" in output


def test_the_demo(tmp_path):
    (tmp_path / "a file").write_bytes(os.urandom(5_000_000))
    output = shell(f"'{ROOT}/scripts/demo' '{tmp_path}/a file'", GPUMEMD_BIN=str(BIN))
    assert "The bytes match." in output


def test_the_examples_build_against_an_install_outside_the_tree(cpu_daemon, tmp_path):
    if SANITIZED or not (BIN.parent / "CMakeCache.txt").exists():
        pytest.skip("needs the release build's folder")
    shutil.copytree(ROOT / "examples/cpp", tmp_path / "source")
    shell(
        f"""cd {tmp_path}
        cmake --install {BIN.parent} --prefix staged && mv staged prefix
        cmake -S source -B build -G Ninja -DCMAKE_PREFIX_PATH=$PWD/prefix && cmake --build build"""
    )
    assert "The bytes match." in shell(f"{tmp_path}/build/round_trip /bin/sh {cpu_daemon.tcp}")
    tests = f"env -u GPUMEMD_BINARY {tmp_path}/build/cache_test"
    assert "[  PASSED  ] 2 tests" in shell(tests)
    leaky = shell(f"! {tests} --gtest_also_run_disabled_tests --gtest_filter=*Leak*")
    assert 'leaked 1024 bytes: 0 handle(s) and 1 bundle(s) "forgotten"' in leaky

    (guide := tmp_path / "guide").mkdir()
    (guide / "cache_test.cc").write_text(*blocks("docs/guides/testing.md", "cpp"))
    (guide / "CMakeLists.txt").write_text(*blocks("docs/guides/testing.md", "cmake"))
    _, build_and_run = example("docs/guides/testing.md", "libgtest-dev").splitlines()
    settings = {"CMAKE_PREFIX_PATH": str(tmp_path / "prefix"), "CMAKE_GENERATOR": "Ninja"}
    script = f"cd {guide}; unset GPUMEMD_BINARY; {build_and_run}"
    assert "[  PASSED  ] 1 test" in shell(script, **settings)


def test_the_example_files_are_accepted(short_path):
    tenants, config = short_path / "tenants.json", short_path / "gpumemd.toml"
    tenants.write_text(*blocks("docs/security.md", "json"))
    config.write_text(*blocks("docs/daemon.md", "toml"))
    files = ["--tenants", tenants, "--config", config]
    with Daemon("--backend=cpu", "--listen=127.0.0.1:0", "--model-root=/", *files) as daemon:
        assert daemon.stop() == 0
