"""What depends on what, in the source and in the binaries."""

import ast
import graphlib
import os
import re
import subprocess
from pathlib import Path

import pytest
from support import ROOT

import gpumemd

BUILD = Path(os.environ["GPUMEMD_BINARY"]).parents[1]
RUNTIME = re.compile(r"(ld-linux.*|lib(c|dl|gcc_s|m|pthread|stdc\+\+))\.so")


def output(*command):
    return subprocess.check_output(command, text=True)


def exported(library):
    return set(output("nm", "--dynamic", "--defined-only", "--just-symbols", library).split())


def test_no_python_module_imports_itself_through_others():
    package = ROOT / "client/python/gpumemd"

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = path.parents[node.level - 1]
                for name in [node.module] if node.module else [each.name for each in node.names]:
                    yield base / f"{name.replace('.', '/')}.py"

    graph = {path: set(imported(path)) for path in package.rglob("*.py")}
    assert package / "_client.py" in graphlib.TopologicalSorter(graph).static_order()


def includes_by_folder():
    return {
        folder.name: {
            name
            for path in folder.rglob("*")
            if path.suffix in (".cc", ".h")
            for name in re.findall(r'^#include ["<](.*)[">]', path.read_text(), re.MULTILINE)
        }
        for folder in (ROOT / "server").iterdir()
        if folder.is_dir()
    }


def test_no_folder_of_the_server_includes_itself_through_others():
    graph = {
        folder: {name.split("/")[1] for name in names if name.startswith("server/")} - {folder}
        for folder, names in includes_by_folder().items()
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index("device") < order.index("dispatch") < order.index("transport")


def test_only_the_transports_know_grpc():
    knowing = {
        folder
        for folder, names in includes_by_folder().items()
        if any(re.search(r"^grpc|\.pb\.h$|common/wire", name) for name in names)
    }
    assert knowing == {"transport"}


def test_the_core_shows_exactly_its_header():
    header = (ROOT / "client/core/include/gpumemd/core.h").read_text()
    declared = set(re.findall(r"^GPUMEMD_API [^(]*?(\w+)\(", header, re.MULTILINE))
    assert exported(BUILD / "client/core/libgpumemd_core.so") == declared


def test_the_extension_shows_only_its_entry():
    assert exported(gpumemd._core.__file__) == {"PyInit__core"}


@pytest.mark.parametrize("which", ["core", "extension"])
def test_it_needs_only_the_compilers_runtime(which):
    library = {"core": BUILD / "client/core/libgpumemd_core.so"}.get(which, gpumemd._core.__file__)
    needed = re.findall(r"NEEDED\s+(\S+)", output("objdump", "-p", library))
    assert "libc.so.6" in needed
    assert [name for name in needed if not RUNTIME.match(name)] == []
    assert not re.search(rb"4absl|4grpc|8protobuf", Path(library).read_bytes())
