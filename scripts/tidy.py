"""Runs clang-tidy on every source file of a build, skipping those that passed as they now are.

A file is unchanged if its command, the checks and all of the project's files that it includes are.
"""

from __future__ import annotations

import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TIDY = "clang-tidy-19"
PASSED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "gpumemd/tidy"


def dependencies(build: Path) -> dict[Path, list[Path]]:
    """What Ninja saw each source file include, the file itself first."""
    listing = subprocess.check_output(["ninja", "-C", build, "-t", "deps"], text=True)
    blocks = (block.splitlines()[1:] for block in listing.split("\n\n"))
    paths = ([Path(os.path.normpath(build / line.strip())) for line in lines] for lines in blocks)
    return {files[0]: files for files in paths if files}


def fingerprint(command: str, files: list[Path]) -> str:
    digest = hashlib.sha256(command.replace(str(ROOT), "").encode())
    for path in [ROOT / ".clang-tidy", ROOT / "tests/.clang-tidy", *files]:
        own = path.is_relative_to(ROOT)
        digest.update(path.read_bytes() if own else f"{path} {path.stat().st_mtime}".encode())
    return digest.hexdigest()


def main(build: Path) -> int:
    included = dependencies(build)
    PASSED.mkdir(parents=True, exist_ok=True)

    def check(entry: dict[str, str]) -> bool:
        source = Path(entry["file"])
        marker = PASSED / fingerprint(entry["command"], included[source])
        if marker.exists():
            return True
        command = [TIDY, "--quiet", "-p", str(build), str(source)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            print(result.stdout or result.stderr, flush=True)
            return False
        marker.touch()
        return True

    entries = json.loads((build / "compile_commands.json").read_text())
    own = [entry for entry in entries if not Path(entry["file"]).is_relative_to(build)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(check, own))
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    return 0 if results and all(results) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
