"""A private daemon for tests. `gpumemd.pytest_plugin` offers it as a fixture."""

from __future__ import annotations

import gc
import hashlib
import json
import os
import secrets
import shutil
import signal
import socket
import sysconfig
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._client import Client
from ._connect import connect
from ._errors import UnreachableError
from ._process import Server

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["Daemon"]

_SETTLE_SECONDS = 2


class Daemon:
    """A gpumemd process on a socket and a loopback port of its own, so any number can run at once.

    It serves once this returns. It is killed at `close`, at the end of a `with` block, or when the
    thread that started it ends.

    Args:
        memory_limit: For each device, in bytes or such as "64MiB". A small one provokes
            `OutOfMemoryError`.
        backend: "auto", "cuda", "vulkan" or "cpu". By default $GPUMEMD_TEST_BACKEND, or else
            "auto".
        model_roots: Folders to load from, besides its own `model_root`.
        tenants: Entries of a tenants file, in which a credential may be {"token": TEXT}. The admin
            "testing" is added, whose token is `token`.
        keeper: Run gpumemd-keeper too, from beside the program, so that bundles survive `restart`.
            Otherwise it has no keeper.
        state: Give it a state folder, `state_dir`, so that bundles survive `restart` on disk.
        arguments: More flags for gpumemd.
        environment: Added to this process's, of which it gets no GPUMEMD_ variable.
        binary: The program. By default $GPUMEMD_BINARY, or else gpumemd on the PATH, or that of
            the gpumemd-daemon wheel.
    """

    address: str
    """The Unix socket."""
    tcp_address: str
    model_root: Path
    """An empty folder that it can load from."""
    state_dir: Path
    """Its --state-dir, if it has one."""
    token: str
    """An admin's; empty unless there are tenants."""

    def __init__(
        self,
        *,
        memory_limit: int | str | None = None,
        backend: str | None = None,
        model_roots: Sequence[str | os.PathLike[str]] | str | os.PathLike[str] = (),
        tenants: Sequence[Mapping[str, Any]] | None = None,
        keeper: bool = False,
        state: bool = False,
        arguments: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
        binary: str | os.PathLike[str] | None = None,
    ) -> None:
        program = _find(binary or os.environ.get("GPUMEMD_BINARY") or "gpumemd")
        # Not $TMPDIR, which test runners make too long for a socket's path.
        self._directory = Path(tempfile.mkdtemp(prefix="gpumemd-test-", dir="/tmp"))
        # gpumemd reads these as flags, which could tie it to a real daemon's keeper.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("GPUMEMD_")}
        # A keeper that the daemon started by itself would outlive `close`.
        self._environment = inherited | {"GPUMEMD_KEEPER": "none"} | dict(environment or {})
        self._servers: list[Server] = []
        self.address = f"unix:{self._directory}/gpumemd.sock"
        # Bound but never listening, this keeps other programs off the port during a restart.
        self._port = socket.socket()
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port.bind(("127.0.0.1", 0))
        self.tcp_address = f"127.0.0.1:{self._port.getsockname()[1]}"
        self.model_root = self._directory / "models"
        self.state_dir = self._directory / "state"
        self.token = "" if tenants is None else secrets.token_urlsafe()
        try:
            self.model_root.mkdir()
            if isinstance(model_roots, str | os.PathLike):
                model_roots = [model_roots]
            roots = [self.model_root, *(Path(root).absolute() for root in model_roots)]
            self._program = program
            self._flags = [
                f"--backend={backend or os.environ.get('GPUMEMD_TEST_BACKEND') or 'auto'}",
                *([] if memory_limit is None else [f"--memory-limit={memory_limit}"]),
                *(f"--model-root={root}" for root in roots),
                *([] if tenants is None else [f"--tenants={self._write_tenants(tenants, roots)}"]),
                *([f"--state-dir={self.state_dir}"] if state else []),
                *arguments,
            ]
            if keeper:
                path = self._directory / "keeper.sock"
                self._run(_find(Path(program).with_name("gpumemd-keeper")), f"--listen={path}")
                self._flags.append(f"--keeper={path}")
            self.start()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def pid(self) -> int:
        return self._servers[-1].pid

    def connect(self, **options: Any) -> Client:
        """A client on its Unix socket, by default with its `token`. Takes `connect`'s options."""
        token: dict[str, Any] = {} if "token_file" in options else {"token": self.token}
        return connect(self.address, **(token | options))

    def log(self) -> str:
        """All that it has written to standard error."""
        return (self._directory / "log").read_text(errors="replace")

    def assert_nothing_in_use(self) -> None:
        """Raises AssertionError, saying what is held, unless all memory is given up in a moment."""
        with self.connect() as client:
            if client.usage().used_bytes:
                gc.collect()  # In a large process, this alone can take seconds.
            # The daemon takes a moment to notice that a client or a mapping has gone.
            deadline = time.monotonic() + _SETTLE_SECONDS
            while (usage := client.usage()).used_bytes:
                if time.monotonic() > deadline:
                    names = [bundle.name for bundle in client.list()]
                    left = {
                        f"{usage.handles} handle(s)": usage.handles,
                        f"{usage.exported_bytes} mapped bytes": usage.exported_bytes,
                        f"the bundles {names}": len(names),
                    }
                    found = ", ".join(text for text, count in left.items() if count)
                    raise AssertionError(f"the test leaked {usage.used_bytes} bytes: {found}")
                time.sleep(0.01)

    def stop(self, signal_number: int = signal.SIGTERM) -> int:
        """Sends a signal and waits, killing it if need be.

        Returns its exit status, which is 128 + N if it died of signal N.
        """
        return self._servers[-1].stop(signal_number)

    def start(self) -> None:
        """Starts it again after `stop`, on the same addresses."""
        listen = (f"--listen={address}" for address in (self.address, self.tcp_address))
        self._run(self._program, *listen, *self._flags)

    def restart(self, signal_number: int = signal.SIGKILL) -> None:
        self.stop(signal_number)
        self.start()

    def close(self) -> None:
        """Kills it and its keeper, and removes its files. Repeating it is harmless."""
        for server in reversed(self._servers):
            server.stop(signal.SIGKILL)
        self._port.close()
        shutil.rmtree(self._directory, ignore_errors=True)

    def _run(self, *command: str) -> Server:
        self._servers.append(Server(command, self._environment, self._directory / "log"))
        return self._servers[-1]

    def _write_tenants(self, tenants: Sequence[Mapping[str, Any]], roots: list[Path]) -> Path:
        admin: dict[str, Any] = {
            "name": "testing",
            "role": "admin",
            "credentials": [{"token": self.token}],
            "model_roots": roots,
        }
        entries = [
            {**tenant, "credentials": [_hashed(each) for each in tenant.get("credentials", ())]}
            for tenant in (*tenants, admin)
        ]
        path = self._directory / "tenants.json"
        path.write_text(json.dumps({"tenants": entries}, default=os.fspath))
        return path


def _find(program: str | os.PathLike[str]) -> str:
    folders = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    if (found := shutil.which(os.fspath(program), path=folders)) is None:
        raise UnreachableError(
            f"the program {program} was not found; install gpumemd-daemon, or set GPUMEMD_BINARY"
        )
    return found


def _hashed(credential: Mapping[str, str]) -> dict[str, str]:
    stored = dict(credential)
    if "token" in stored:
        stored["token_sha256"] = hashlib.sha256(stored.pop("token").encode()).hexdigest()
    return stored
