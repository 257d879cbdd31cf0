"""Fixtures that give each test a daemon of its own. pytest finds them by itself.

    @pytest.mark.gpumemd(memory_limit="64MiB")
    def test_cache_evicts(gpumemd_client): ...

The mark is optional. It takes the options of `gpumemd.testing.Daemon`, and `allow_leaks=True` for a
test that means to leave memory in use or ends the daemon itself.
"""

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from ._client import Client
from .testing import Daemon

_DAEMON = pytest.StashKey[Daemon]()
_PASSED = pytest.StashKey[bool]()
_CHECKED = pytest.StashKey[bool]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "gpumemd(memory_limit, backend, model_roots, tenants, keeper, state, arguments, "
        "environment, binary, allow_leaks): sets up the test's private gpumemd",
    )


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if report.when == "call" and _DAEMON in item.stash:
        item.stash[_PASSED] = report.passed
        if report.failed:
            report.sections.append(("gpumemd's log", item.stash[_DAEMON].log()))


@pytest.fixture
def gpumemd_daemon(request: pytest.FixtureRequest) -> Iterator[Daemon]:
    """A private daemon, on a GPU if there is one. The test fails if it leaves memory in use."""
    options = _options(request.node)
    options.pop("allow_leaks", None)
    with _default_daemon(options) as daemon:
        request.node.stash[_DAEMON] = daemon
        yield daemon
        _check_for_leaks(request.node)


@pytest.fixture
def gpumemd_client(request: pytest.FixtureRequest, gpumemd_daemon: Daemon) -> Iterator[Client]:
    """A client of `gpumemd_daemon`, over its Unix socket. With tenants, it is the admin."""
    with gpumemd_daemon.connect() as client:
        yield client
        _check_for_leaks(request.node)  # Before closing the client frees what it leaked.


@pytest.fixture(scope="session")
def gpumemd_session_options() -> dict[str, Any]:
    """Override it to give `gpumemd_session_daemon` options of `gpumemd.testing.Daemon`."""
    return {}


@pytest.fixture(scope="session")
def gpumemd_session_daemon(gpumemd_session_options: dict[str, Any]) -> Iterator[Daemon]:
    """One daemon for all tests, so that a model is loaded once. Leaks are not looked for."""
    with _default_daemon(gpumemd_session_options) as daemon:
        yield daemon


@contextlib.contextmanager
def _default_daemon(options: dict[str, Any]) -> Iterator[Daemon]:
    """The code under test, and its child processes, reach it without being given an address."""
    with Daemon(**options) as daemon, pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUMEMD_ADDRESS", daemon.address)
        yield daemon


def _options(item: pytest.Item) -> dict[str, Any]:
    """Those of the test's marks, of which the closest wins."""
    marks = reversed(list(item.iter_markers("gpumemd")))
    return {name: value for mark in marks for name, value in mark.kwargs.items()}


def _check_for_leaks(item: pytest.Item) -> None:
    # A failed test's traceback holds its variables.
    due = item.stash.get(_PASSED, False) and _CHECKED not in item.stash
    if not due or _options(item).get("allow_leaks"):
        return
    item.stash[_CHECKED] = True
    # pytest itself holds the values of the test's fixtures, though it has torn them down.
    getattr(item, "funcargs", {}).clear()
    try:
        item.stash[_DAEMON].assert_nothing_in_use()
    except AssertionError as leak:
        remedy = "if that is meant, mark it @pytest.mark.gpumemd(allow_leaks=True)"
        raise pytest.fail.Exception(f"{leak}; {remedy}", pytrace=False) from None
