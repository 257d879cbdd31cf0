"""An engine's connection to the daemon."""

import functools

from .._client import Client
from .._connect import connect
from .._errors import UnreachableError


def connect_engine() -> Client:
    try:
        client = connect()
    except UnreachableError as error:
        raise UnreachableError(
            f"--load-format gpumemd needs a daemon: {error} Start one with `gpumemd` or "
            "`systemctl start gpumemd`. In a container, mount the folder of its socket; "
            "GPUMEMD_ADDRESS names another socket"
        ) from None
    client._connection.expect_local()
    return client


process_client = functools.cache(connect_engine)
"""One client for all models of a process, which must not fork afterwards."""
