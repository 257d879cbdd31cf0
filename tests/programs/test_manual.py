"""What the manual tells users to do."""

import os
import re
import shutil
import subprocess

import pytest
from programs import BIN, ROOT, SANITIZED, Daemon


def shell(script, **environment):
    command = ["bash", "-euo", "pipefail", "-c", script]
    return subprocess.check_output(command, text=True, env=os.environ | environment)


def test_the_grpcurl_walk_through(cpu_daemon):
    if not shutil.which("grpcurl"):
        pytest.skip("grpcurl is not installed")
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/protocol.md").read_text(), re.DOTALL)
    output = shell("".join(blocks), ADDRESS=cpu_daemon.tcp)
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


def test_from_nothing_to_a_secured_remote_client(short_path):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/security.md").read_text(), re.DOTALL)
    prepare, serve, use = (f"cd {short_path}\n{block}" for block in blocks)
    variables = {"PATH": f"{BIN}:{os.environ['PATH']}", "HOST": "localhost", "PORT": "0"}
    shell(prepare, **variables)
    # On loopback; test_tls.py shows that these flags suffice for any address.
    serve = serve.replace('gpumemd --listen "0.0.0.0', 'exec gpumemd --listen "127.0.0.1')
    assert "0.0.0.0" not in serve
    with Daemon(wrapper=["bash", "-c", serve], env=os.environ | variables) as daemon:
        variables["PORT"] = daemon.addresses[0].split(":")[1]
        assert shell(use, **variables).endswith("\nhello\n")
        (short_path / "research.token").write_text("another")
        with pytest.raises(subprocess.CalledProcessError):
            shell(use, **variables)


def test_the_example_files_are_accepted(short_path):
    def example(page, language):
        text = (ROOT / "docs" / page).read_text()
        (short_path / language).write_text(
            re.search(f"```{language}\n(.*?)```", text, re.DOTALL)[1]
        )
        return short_path / language

    files = ["--tenants", example("security.md", "json"), "--config", example("daemon.md", "toml")]
    with Daemon("--backend=cpu", "--listen=127.0.0.1:0", "--model-root=/", *files) as daemon:
        assert daemon.stop() == 0
