"""The man page, and the completions in real shells."""

import os
import re
import shutil
import subprocess

import pytest
from control import Control, Terminal
from programs import BIN, ROOT, run

AWKWARD = "we ird$(touch pwned)`touch pwned`"

# What is typed before Tab, and what the last word becomes.
COMPLETIONS = [
    ("do", "doctor"),
    ("--timeout 5 --json end", "end-lease"),
    ("load --upl", "--upload"),
    ("load x --token-f", "--token-file"),
    ("get x y --format saf", "safetensors"),
    ("completion z", "zsh"),
    ("show ll", "llama"),
    ("load --device cpu:0 llama ll", "llama.safetensors"),
    ("--ca ll", "llama.safetensors"),
    ("rm llama we", AWKWARD),
    ("show org/m:", "org/m:v1"),
    ("show w@x", "w@x1"),
    ("get x y --format=gg", "--format=gguf"),
]


def need(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")


def generated(*arguments):
    result = run("gpumemctl", *arguments, text=True)
    assert result.returncode == 0
    return result.stdout


@pytest.fixture
def shell_options(cpu_daemon, tmp_path):
    for name in ("llama", "org/m:v1", "w@x1", AWKWARD):
        Control(cpu_daemon.unix)("put", name, "-", input=b"")
    (tmp_path / "llama.safetensors").touch()
    path = f"{BIN}:{os.environ['PATH']}"
    variables = {"PATH": path, "GPUMEMD_ADDRESS": cpu_daemon.unix, "HOME": str(tmp_path)}
    yield {"cwd": tmp_path, "env": variables | {"TERM": "dumb"}}
    assert not (tmp_path / "pwned").exists()


@pytest.mark.parametrize(
    ("shell", "setup"),
    [
        (["bash", "--norc", "-i"], "source <(gpumemctl completion bash)"),
        (
            ["zsh", "-f", "-i"],
            "mkdir f; gpumemctl completion zsh >f/_gpumemctl; fpath=(f $fpath); bindkey -e;"
            " autoload compinit; compinit -uD",
        ),
    ],
    ids=["bash", "zsh"],
)
def test_tab_completes(shell_options, shell, setup):
    need(shell[0])
    with Terminal() as terminal:
        ends = dict.fromkeys(("stdin", "stdout", "stderr"), terminal.end)
        process = subprocess.Popen(["setsid", "--ctty", *shell], **ends, **shell_options)
        try:
            last = """last() { printf '<%s%s>' = "${@: -1}"; printf '|%s|' end; }"""
            os.write(terminal.screen, f"{setup}; {last}; PS1=$((6 * 7))'? '\n".encode())
            for typed, expected in COMPLETIONS:
                terminal.read_until(b"42? ")
                # Ctrl-A goes to the line's start, to put a command that shows it in front.
                os.write(terminal.screen, f"gpumemctl {typed}\t\x01last \n".encode())
                terminal.read_until(b"<=")
                assert terminal.read_until(b">|end|").decode().rstrip("=") == expected
        finally:
            process.kill()
            process.wait()


def test_fish_completes(shell_options):
    need("fish")
    script = "gpumemctl completion fish | source\n" + "".join(
        f"complete -C 'gpumemctl {typed}'; echo\n" for typed, _ in COMPLETIONS
    )
    output = subprocess.check_output(["fish", "--no-config", "-c", script], **shell_options)
    offers = [block.split("\t")[0] for block in output.decode().strip().split("\n\n")]
    assert offers == [expected for _, expected in COMPLETIONS]


def test_the_man_page_and_the_manual_have_every_command_and_option():
    need("mandoc")
    command = ["mandoc", "-Werror", "-Tascii"]
    page = subprocess.check_output(command, input=generated("--generate=man"), text=True)
    page = re.sub(".\b", "", page)
    assert re.search(r"^NAME\s+gpumemctl - ", page, re.MULTILINE)
    usage = generated("--help")
    commands = re.findall(r"^  ([a-z][a-z-]+) ", usage.partition("Subcommands:")[2], re.MULTILINE)
    assert {"load", "doctor"} < set(commands)
    usage += "".join(generated(command, "--help") for command in commands)
    manual = (ROOT / "docs/cli.md").read_text()
    for word in {*commands, *re.findall(r"--[a-z-]+", usage)}:
        assert re.search(rf"(?<![\w-]){word}\b", page), word
        assert re.search(rf"[\s`\[]{word}\b", manual), word


def test_the_daemons_flags_and_choices_are_offered():
    def offers(*words):
        printed = run("gpumemd", "--complete", *words, text=True).stdout
        return [line.split("\t")[0] for line in printed.splitlines()]

    assert offers("--state-") == ["--state-dir", "--state-limit"]
    assert offers("--insecure", "--backend", "c") == ["cuda", "cpu"]
    assert "complete -F _gpumemd gpumemd" in run("gpumemd", "--generate=bash", text=True).stdout
