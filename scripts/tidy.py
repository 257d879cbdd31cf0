"""Runs clang-tidy on the own sources of some builds, skipping those that passed as they now are.

Headers take most of the time, so the sources of a unity build's file are checked together. They are
joined and not included, as some checks look only at the main file.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TIDY = "clang-tidy-19"
PASSED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "gpumemd/tidy"


@dataclass
class Unit:
    """What the compiler took in one run."""

    build: Path
    sources: list[Path]
    flags: list[str]
    inputs: list[Path]
    """The sources, and all that they include."""

    @property
    def config(self) -> Path:
        configs = (folder / ".clang-tidy" for folder in self.sources[0].parents)
        return next(config for config in configs if config.exists())

    def fingerprint(self) -> str:
        digest = hashlib.sha256(shlex.join(self.flags).replace(str(ROOT), "").encode())
        for path in [ROOT / ".clang-tidy", self.config, *self.inputs]:
            own = path.is_relative_to(ROOT)
            digest.update(path.read_bytes() if own else f"{path} {path.stat().st_mtime}".encode())
        return digest.hexdigest()

    def complaints(self) -> str:
        texts = {source: source.read_text() for source in self.sources}
        lines = [f"{s}:{n + 1}:" for s, text in texts.items() for n in range(text.count("\n"))]
        with tempfile.NamedTemporaryFile("w", suffix=".cc", dir=self.build) as joined:
            joined.writelines(texts.values())
            joined.flush()
            command = [TIDY, "--quiet", f"--config-file={self.config}", joined.name, "--"]
            result = subprocess.run(
                [*command, *self.flags], capture_output=True, text=True, check=False
            )
        if result.returncode == 0:
            return ""
        place = re.compile(rf"{re.escape(joined.name)}:(\d+):")
        return place.sub(lambda found: lines[int(found[1]) - 1], result.stdout + result.stderr)


def units(build: Path) -> list[Unit]:
    listing = subprocess.check_output(["ninja", "-C", build, "-t", "deps"], text=True)
    blocks = (block.splitlines()[1:] for block in listing.split("\n\n"))
    paths = ([Path(os.path.normpath(build / line.strip())) for line in lines] for lines in blocks)
    inputs_of = {files[0]: files for files in paths if files}

    found = []
    for entry in json.loads((build / "compile_commands.json").read_text()):
        inputs = [path for path in inputs_of[Path(entry["file"])] if path.suffix != ".cxx"]
        sources = [p for p in inputs if p.suffix == ".cc" and not p.is_relative_to(build)]
        words = shlex.split(entry["command"])
        if sources:
            found.append(Unit(build, sources, words[1 : words.index("-o")], inputs))
    return found


def main(builds: list[Path]) -> int:
    PASSED.mkdir(parents=True, exist_ok=True)

    def check(unit: Unit) -> int:
        """How many of its sources are clean."""
        marker = PASSED / unit.fingerprint()
        if not marker.exists() and (complaints := unit.complaints()):
            print(complaints, flush=True)
            return 0
        marker.touch()
        return len(unit.sources)

    every = (unit for build in reversed(builds) for unit in units(build))
    distinct = {tuple(unit.sources): unit for unit in every}  # Of the first build that has it.
    longest_first = sorted(distinct.values(), key=lambda unit: -len(unit.sources))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = sum(pool.map(check, longest_first))
    total = sum(len(unit.sources) for unit in longest_first)
    print(f"clang-tidy: {clean} of {total} files are clean")
    return 0 if 0 < clean == total else 1


if __name__ == "__main__":
    sys.exit(main([Path(build).resolve() for build in sys.argv[1:]]))
