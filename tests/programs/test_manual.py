"""What the manual tells users to do, run from its own text."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
from programs import BIN, ROOT, SANITIZED, Daemon, eventually
from safetensors.numpy import load_file, save_file

PAGES = [
    "README.md",
    "CHANGELOG.md",
    *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md")),
]
PAGES_RUN_WHOLE = {
    "docs/architecture.md": "by hand; needs a GPU",
    "docs/cpp.md": "tests/conformance",
    "docs/engines.md": "tests/engines, with tiny models; not the containers",
    "docs/performance.md": "by hand; needs a GPU",
    "docs/plans.md": "tests/python",
    "docs/protocol.md": "test_the_grpcurl_walk_through",
    "docs/python.md": "tests/python",
    "docs/pytorch.md": "tests/python",
}

# An example goes by its page and some words of its own. `runs` adds to this.
RUN_HERE = []
RUN_ELSEWHERE = {
    ("README.md", "scripts/test"): "CI; scripts/demo is run below, short of building",
    ("docs/deployment.md", "scripts/package"): "scripts/check-deployment packages; needs root",
    ("docs/deployment.md", "sudo apt install"): "scripts/check-deployment systemd; needs root",
    ("docs/deployment.md", "systemctl --user"): "scripts/check-deployment systemd; needs root",
    ("docs/deployment.md", "helm upgrade --install"): "scripts/check-deployment kubernetes",
    ("docs/deployment.md", "--cascade=orphan"): "scripts/check-deployment kubernetes",
    ("docs/deployment.md", "docker build"): "nothing, as it needs Docker; see the stage `images`",
    (
        "docs/deployment.md",
        "docker compose",
    ): "nothing, as it needs Docker; see the stage `compose`",
    ("docs/keeper.md", "--campaign-backend gpu"): "by hand; needs a GPU",
}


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
        self.process = subprocess.Popen(
            ["bash", "-euo", "pipefail"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=home,
            env=os.environ | {"HOME": str(home), "PATH": f"{BIN}:{os.environ['PATH']}"},
            start_new_session=True,
        )
        # Background jobs keep the output open, so a failure must be reported in it.
        self.run(f"trap 'echo @failed' EXIT; export GPUMEMD_ADDRESS=unix:{home}/gpumemd.sock")

    def run(self, script):
        """Returns what has been printed by its end."""
        print(f"{{\n{script}\n}} </dev/null; echo @done", file=self.process.stdin, flush=True)
        printed = ""
        while not printed.endswith("@done\n"):
            printed += self.process.stdout.readline()
            assert "@failed" not in printed, printed
        return printed.removesuffix("@done\n")

    def python(self, code, then=""):
        (self.home / "example.py").write_text(code)
        return self.run(f"'{sys.executable}' example.py {then}")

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


def write_model(folder, layers):
    folder.mkdir(parents=True)
    tensors = {f"layer{i}": np.full((4, 4), i, np.float32) for i in range(layers)}
    save_file(tensors, folder / "model.safetensors")
    return folder / "model.safetensors"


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


@runs("README.md", "gpumemctl load", "import gpumemd")
def test_the_first_steps(terminal, examples):
    start, attach = examples
    write_model(terminal.home / "models/Llama-3.1-8B", layers=2)
    terminal.run("pip() { :; }")  # The tests' Python has the package already.
    terminal.run(start)
    assert terminal.python(attach + "print(weights['layer1'].numpy().sum())") == "16.0\n"


@runs("docs/cli.md", "gpumemctl load")
def test_a_checkpoint_goes_in_and_out(terminal, examples):
    file = write_model(terminal.home / "Llama-3.1-8B", layers=2)
    terminal.run("gpumemd --model-root ~ & gpumemctl health --wait")
    assert "layer1" in terminal.run(*examples)
    np.testing.assert_equal(load_file(terminal.home / "out.safetensors"), load_file(file))


@runs("docs/tiers.md", "gpumemctl demote", "weights.use()")
def test_a_model_is_demoted_and_used(terminal, examples):
    start, use = examples
    folder = terminal.home / "models/Llama-3.1-8B"
    config = "transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, eos_token_id=None)"
    terminal.python(
        f"import transformers\ntransformers.GPT2LMHeadModel({config}).save_pretrained('{folder}')"
    )
    assert re.search(r'" is in the (disk|host) tier\n.*\nlocked', terminal.run(start), re.DOTALL)
    assert terminal.python(use + "print(tokens.shape[1])") == "9\n"


@runs("docs/sources.md", "hf://distilbert")
def test_a_model_comes_from_the_hub(terminal, examples):
    assert "82 tensor(s)" in terminal.run(*examples)


@runs("docs/fleet.md", "--follow")
def test_a_daemon_copies_from_another(terminal, examples):
    write_model(terminal.home / "models/Llama-3.1-8B", layers=2)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = str(unused.getsockname()[1])
    digest = terminal.run(examples[0].replace("7447", port)).split()[-1]
    assert terminal.run(f"gpumemctl -a 127.0.0.1:{port} digest llama") == f"{digest}\n"


@runs("docs/daemon.md", "--memory-limit")
def test_a_daemon_starts_in_the_background(terminal, examples):
    assert re.search(r"SERVING\n.*\ncpu:0 ", terminal.run(*examples), re.DOTALL)


@runs("docs/keeper.md", "kill -KILL")
def test_a_bundle_outlives_a_crash(terminal, examples):
    assert terminal.run(*examples).endswith("\nhello\n")


@runs("docs/keeper.md", "gpumemd-keeper &")
def test_a_bundle_outlives_a_stop(terminal, examples):
    assert terminal.run(*examples).endswith("\nhello\n")


@runs("docs/vulkan.md", "--backend vulkan", "export_to_vulkan")
def test_a_buffer_of_a_vulkan_device_is_exported(terminal, examples):
    assert "vulkan:0" in terminal.run(examples[0])
    assert terminal.python(examples[1]).endswith("7 bytes at 0 of an allocation of 2097152\n")


@runs("docs/models.md", "distilgpt2", "openai-community", "wait_for_version", "move gpt cpu")
def test_a_worker_follows_a_rollout_and_a_new_daemon(terminal, examples):
    start, roll_out, follow, sleep = examples
    cache = terminal.home / ".cache/huggingface/hub"
    write_model(cache / "models--distilbert--distilgpt2/snapshots/1", layers=2)
    write_model(cache / "models--openai-community--gpt2/snapshots/2", layers=3)
    terminal.run("export GPUMEMD_KEEPER=~/keeper.sock; gpumemd-keeper &")
    assert "layer1" in terminal.run(start + "daemon=$!")
    assert terminal.run(sleep).count('"gpt" now has') == 2
    assert eventually(terminal.sees_a_kept_bundle)

    log = terminal.home / "worker.log"
    log.touch()
    terminal.python(follow, f">{log} &")
    first = "serving distilbert/distilgpt2 with 2 tensors\n"
    assert eventually(lambda: log.read_text() == first)
    terminal.run("kill $daemon; wait $daemon")
    terminal.run(start)
    terminal.run(roll_out)
    second = "serving openai-community/gpt2 with 3 tensors\n"
    assert eventually(lambda: log.read_text() == first + second)
    assert "example.py" in terminal.run("gpumemctl show gpt")


@runs("docs/remote.md", "openssl req", "--tls-cert", "GPUMEMD_CA", "retain", "reconnect")
def test_from_nothing_to_a_secured_remote_client(terminal, examples):
    prepare, serve, use, hand_over, persist = examples
    terminal.run("HOST=localhost PORT=0\n" + prepare)
    # On loopback; test_tls.py shows that these flags suffice for any address.
    serve = serve.replace("0.0.0.0", "127.0.0.1").strip()
    printed = terminal.run(f'exec 3< <({serve}); read -r _ address <&3; echo "$address"')
    assert terminal.run(f"PORT={printed.split(':')[1]}" + use).endswith("\nhello\n")

    # The next upload finds that its lease has ended.
    again = """
import subprocess
subprocess.run(["gpumemctl", "end-lease", str(client.list_leases()[0].id)], check=True)
print(upload(array).numpy().sum())"""
    tenants = terminal.home / "tenants.json"
    tenants.write_text(tenants.read_text().replace('"quota"', '"role": "admin", "quota"'))
    assert eventually(lambda: "(admin)" in terminal.run("gpumemctl status"))
    assert terminal.python(hand_over + persist + again).endswith("66.0\n")

    terminal.run("echo another > research.token")
    assert terminal.run("gpumemctl ls || echo $?") == "7\n"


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


def test_the_example_files_are_accepted(short_path):
    tenants, config = short_path / "tenants.json", short_path / "gpumemd.toml"
    tenants.write_text(*blocks("docs/security.md", "json"))
    config.write_text(*blocks("docs/daemon.md", "toml"))
    files = ["--tenants", tenants, "--config", config]
    with Daemon("--backend=cpu", "--listen=127.0.0.1:0", "--model-root=/", *files) as daemon:
        assert daemon.stop() == 0
