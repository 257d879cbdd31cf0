"""A server process for tests, which announces its addresses and never outlives its starter."""

import selectors
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from signal import SIGKILL

from ._errors import UnreachableError

_START_SECONDS = 60
_STOP_SECONDS = 10

# Sets PR_SET_PDEATHSIG to SIGKILL. A `preexec_fn` could too, but is not safe beside threads.
_DIE_WITH_PARENT = (
    "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 9); os.execv(sys.argv[1], sys.argv[1:])"
)


class Server:
    """It serves once this returns. Its standard error is added to `log`."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        with log.open("ab") as errors:
            self._process = subprocess.Popen(
                [sys.executable, "-IS", "-c", _DIE_WITH_PARENT, *command],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=environment,
            )
        self.pid = self._process.pid
        try:
            ready, *self.addresses = self._first_line().split() or [""]
            if ready != "ready":
                status, said = self._wait(), log.read_text(errors="replace")
                raise UnreachableError(f"{command[0]} exited with status {status}: {said}")
        except BaseException:
            self.stop(SIGKILL)
            raise

    def stop(self, signal_number: int) -> int:
        self._process.send_signal(signal_number)
        status = self._wait()
        if self._process.stdout:
            self._process.stdout.close()
        return status

    def _wait(self) -> int:
        """The exit status, as a shell gives it."""
        try:
            status = self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            status = self._process.wait()
        return 128 - status if status < 0 else status

    def _first_line(self) -> str:
        output = self._process.stdout
        assert output is not None
        with selectors.DefaultSelector() as selector:
            selector.register(output, selectors.EVENT_READ)
            return output.readline().decode() if selector.select(_START_SECONDS) else ""
