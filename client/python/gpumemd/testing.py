"""A private daemon for tests. `gpumemd.pytest_plugin` offers it as a fixture."""

from __future__ import annotations

import gc
import os
import selectors
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ._client import connect
from ._errors import UnreachableError

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["Daemon"]

_START_SECONDS = 60
_STOP_SECONDS = 10
_SETTLE_SECONDS = 2

# Sets PR_SET_PDEATHSIG to SIGKILL. A `preexec_fn` could too, but is not safe beside threads.
_DIE_WITH_PARENT = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 9); os.execv(sys.argv[1], sys.argv[1:])"
)


class Daemon:
    """A gpumemd process on a socket and a loopback port of its own, so any number can run at once.

    It serves once this returns. It is killed at `close`, at the end of a `with` block, or when the
    thread that started it ends.

    Args:
        memory_limit: For each device, in bytes or such as "64MiB". A small one provokes
            `OutOfMemoryError`.
        backend: "auto", "cuda" or "cpu". By default $GPUMEMD_TEST_BACKEND, or else "auto".
        arguments: More flags for gpumemd.
        environment: Added to this process's.
        binary: The program. By default $GPUMEMD_BINARY, or else gpumemd on the PATH.
    """

    address: str
    """The Unix socket."""
    tcp_address: str

    def __init__(
        self,
        *,
        memory_limit: int | str | None = None,
        backend: str | None = None,
        arguments: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        binary: str | os.PathLike[str] | None = None,
    ) -> None:
        wanted = os.fspath(binary or os.environ.get("GPUMEMD_BINARY") or "gpumemd")
        if (program := shutil.which(wanted)) is None:
            raise UnreachableError(f"the program {wanted} was not found; set GPUMEMD_BINARY")
        # Not $TMPDIR, which test runners make too long for a socket's path.
        self._directory = Path(tempfile.mkdtemp(prefix="gpumemd-test-", dir="/tmp"))
        flags = [
            f"--backend={backend or os.environ.get('GPUMEMD_TEST_BACKEND') or 'auto'}",
            f"--listen=unix:{self._directory}/gpumemd.sock",
            "--listen=127.0.0.1:0",
            *([] if memory_limit is None else [f"--memory-limit={memory_limit}"]),
            *arguments,
        ]
        with (self._directory / "log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-IS", "-c", _DIE_WITH_PARENT, program, *flags],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, **(environment or {})},
            )
        try:
            self.address, self.tcp_address = self._await_addresses(program)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def pid(self) -> int:
        return self._process.pid

    def log(self) -> str:
        """All that it has written to standard error."""
        return (self._directory / "log").read_text(errors="replace")

    def assert_nothing_in_use(self) -> None:
        """Raises AssertionError, saying what is held, unless all memory is given up in a moment."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        with connect(self.address) as client:
            if client.usage().used_bytes:
                gc.collect()
            # The daemon takes a moment to notice that a client or a mapping has gone.
            while (usage := client.usage()).used_bytes:
                if time.monotonic() > deadline:
                    raise AssertionError(
                        f"the test leaked {usage.used_bytes} bytes; left are {usage.handles} "
                        f"handle(s), {usage.exported_bytes} bytes exported for mapping, and the "
                        f"bundles {[bundle.name for bundle in client.list()]}"
                    )
                time.sleep(0.01)

    def stop(self, signal_number: int = signal.SIGTERM) -> int:
        """Sends a signal and waits, killing it if need be. Returns its status as Popen does."""
        self._process.send_signal(signal_number)
        return self._wait()

    def close(self) -> None:
        """Kills it and removes its files. Repeating it is harmless."""
        self.stop(signal.SIGKILL)
        if self._process.stdout:
            self._process.stdout.close()
        shutil.rmtree(self._directory, ignore_errors=True)

    def _wait(self) -> int:
        try:
            return self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            return self._process.wait()

    def _await_addresses(self, program: str) -> tuple[str, str]:
        output = self._process.stdout
        assert output is not None
        with selectors.DefaultSelector() as selector:
            selector.register(output, selectors.EVENT_READ)
            line = output.readline().decode() if selector.select(_START_SECONDS) else ""
        match line.split():
            case ["ready", unix, tcp, *_]:
                return unix, tcp
        raise UnreachableError(f"{program} exited with status {self._wait()}: {self.log()}")
