import contextlib
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def folder():
    """Outside the checkout, open to other users, and short enough for a socket."""
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        Path(directory).chmod(0o755)
        yield Path(directory)


@pytest.fixture
def stack(folder):
    """Ends processes and containers, before their folder goes."""
    with contextlib.ExitStack() as stack:
        yield stack
