"""What runs in vLLM's engine core: keeping caches, following a name, and standing by."""

import contextlib
import functools
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from vllm.platforms import current_platform

from ..._errors import BusyError, Error, TimeoutError, UnreachableError
from ..._info import ABSENT
from ..._publish import current_version
from ..daemon import connect_engine
from ..election import Election
from . import worker
from .config import Options, logger

Job = Callable[[], object]
_JOB = object()  # A kind of request in the core's queue.
_RETRY_SECONDS = 0.2
_CHECK_SECONDS = 5.0


def initialize_kv_caches(core: Any, run: Job) -> object:
    """Wraps the method that compiles and tunes all kernels."""
    core.collective_rpc(worker.restore_caches)
    result = run()
    core.collective_rpc(worker.save_caches)
    return result


def run_busy_loop(core: Any, run: Job) -> object:
    """Wraps the loop that serves."""
    options = Options.of(core.vllm_config.load_config.model_loader_extra_config)
    handle = core._handle_client_request
    core._handle_client_request = lambda kind, job: job() if kind is _JOB else handle(kind, job)
    if options.follow:
        _Follower(core, options.follow)
    if options.standby:
        _Standby(core, options.standby)
    return run()


def _post(core: Any, job: Job) -> None:
    """Has the core's own thread do the job, between two steps."""
    core.input_queue.put_nowait((_JOB, job))


def _in_background(job: Job) -> None:
    threading.Thread(target=job, name="gpumemd", daemon=True).start()


def _precede(core: Any, name: str, job: Job) -> None:
    method = getattr(core, name)

    @functools.wraps(method)
    def preceded(*args: Any, **kwargs: Any) -> Any:
        job()
        return method(*args, **kwargs)

    setattr(core, name, preceded)


class _Follower:
    """Serves each new version of a bundle. A paused engine catches up before it resumes."""

    def __init__(self, core: Any, name: str) -> None:
        self._core, self._name, self._client = core, name, connect_engine()
        self._pause, self._resume = core.pause_scheduler, core.resume_scheduler
        self._is_pausing = False  # For an update, and not at the user's request.
        self._is_wanted_paused = False
        _precede(core, "pause_scheduler", self._before_pause)
        _precede(core, "resume_scheduler", self._before_resume)
        self._announce(core.collective_rpc(worker.served_version)[0])
        _in_background(self._watch)

    def _watch(self) -> None:
        seen = ABSENT
        while True:
            try:
                seen = self._await_version(seen)
                _post(self._core, self._update)
            except Error as error:
                logger.warning("Cannot watch %s: %s", self._name, error)
                time.sleep(5)

    def _await_version(self, after: int) -> int:
        """Warns if the name is absent meanwhile, as it is after its daemon has lost it."""
        wait = functools.partial(self._client.wait_for_version, self._name, after_version=after)
        while True:
            with contextlib.suppress(TimeoutError, UnreachableError):
                return wait(timeout=_CHECK_SECONDS).version
            with contextlib.suppress(TimeoutError, UnreachableError):
                if current_version(self._client._connection, self._name) == ABSENT:
                    break
        logger.warning("The daemon has no %s, so the weights stay as they are", self._name)
        return wait().version

    def _retry(self) -> None:
        """Not while the daemon is away, as the engine would stand still to wait for it."""
        time.sleep(_RETRY_SECONDS)
        with contextlib.suppress(Error):
            self._client.wait_for_version(self._name)
        _post(self._core, self._update)

    def _update(self) -> None:
        core = self._core
        if "weights" in core.model_executor.sleeping_tags:
            return
        is_draining = core.is_scheduler_paused() and core.has_work()
        outcome = worker.Staging.BUSY if self._is_pausing or is_draining else self._stage(0)
        if outcome is worker.Staging.BUSY:
            _in_background(self._retry)
        elif outcome is worker.Staging.READY and core.is_scheduler_paused():
            self._commit()
        elif outcome is worker.Staging.READY:
            self._is_pausing, self._is_wanted_paused = True, False
            self._commit_when_idle()

    def _commit_when_idle(self) -> None:
        if (idle := self._pause("keep", clear_cache=False)) is not None:
            # Not in the callback, whose exceptions would be lost.
            idle.add_done_callback(lambda _: _post(self._core, self._commit_when_idle))
            return
        self._is_pausing = False
        self._commit()
        if not self._is_wanted_paused:
            self._resume()

    def _before_pause(self) -> None:
        self._is_wanted_paused = True

    def _before_resume(self) -> None:
        self._is_wanted_paused = False
        if self._is_pausing or self._core.has_work():
            _post(self._core, self._update)
        elif (outcome := self._stage(None)) is worker.Staging.READY:
            self._commit()
        elif outcome is worker.Staging.BUSY:
            _in_background(self._retry)

    def _stage(self, timeout: float | None) -> worker.Staging:
        return self._core.collective_rpc(worker.stage_new_version, args=(timeout,))[0]  # type: ignore[no-any-return]

    def _commit(self) -> None:
        """Requests in progress start again from their tokens so far, as the old cache is void."""
        self._core._reset_caches()
        self._announce(self._core.collective_rpc(worker.commit_new_version)[0])

    def _announce(self, version: int) -> None:
        if version != ABSENT:
            self._core.set_weight_version(str(version))
            logger.info("Serving version %d of %s", version, self._name)


class _Standby:
    """Serves only while it is the group's active engine, and holds no KV cache until then."""

    def __init__(self, core: Any, group: str) -> None:
        self._core, self._group = core, group
        self._election = Election(connect_engine(), group)
        _in_background(_die_with_front_end)
        self._is_waiting = not self._election.win(timeout=0.1)
        if not self._is_waiting:
            logger.info("Active in %s", group)
            return
        core.pause_generation("abort")
        if current_platform.is_cuda():
            core.collective_rpc(worker.measure_kv_cache)
            core.release_kv_cache_memory()
            core.collective_rpc(worker.measure_kv_cache)
        for name in ("resume_scheduler", "sleep", "wake_up"):
            _precede(core, name, self._expect_active)
        logger.info("Standing by in %s", group)
        _in_background(self._wait)

    def _expect_active(self) -> None:
        if self._is_waiting:
            raise BusyError(f"this engine stands by while another in {self._group!r} is active")

    def _wait(self) -> None:
        while True:
            try:
                self._election.win(timeout=None)
                break
            except (Error, OSError) as error:
                logger.warning("Cannot wait in %s: %s", self._group, error)
                time.sleep(1)
        _post(self._core, self._take_over)

    def _take_over(self) -> None:
        self._is_waiting = False
        if current_platform.is_cuda():
            self._core.collective_rpc(worker.await_room_for_kv_cache)
            self._core.wake_up(["kv_cache"])
        else:
            self._core.resume_scheduler()
        logger.info("Active in %s", self._group)


def _die_with_front_end() -> None:
    """Or a core that no request can reach would stay the active one."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGKILL)
