"""Building a model once, however many workers want it."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from torch import nn

from .._client import Client
from .._errors import VersionMismatchError
from .._info import ABSENT
from .._waiting import Claim, open_or_claim
from ._attach import attach
from ._meta import meta_parameters
from ._publish import publish
from ._weights import Weights


class Shared(NamedTuple):
    """A model that runs on a bundle, and the weights by which it can sleep and wake.

    It will always have just these two fields, so it is safe to unpack.
    """

    model: nn.Module
    weights: Weights


def attach_or_build(
    client: Client,
    name: str,
    *,
    skeleton: Callable[[], nn.Module],
    build: Callable[[], nn.Module],
    device: str | None = None,
    private: Iterable[str] = (),
    metadata: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> Shared:
    """Attaches to the name. If it is absent, one of all who ask builds it while the others wait.

    Should that one fail or die, the next takes over.

    Args:
        skeleton: Makes the model without loading its weights. It runs under `meta_parameters`.
        build: Makes the model with its weights, to be published.
        device, private, metadata: As for `publish`.
        timeout: As for `Client.claim`.
    """
    private = [private] if isinstance(private, str) else list(private)
    client._connection.expect_local()
    outcome = open_or_claim(client._connection, name, timeout)
    if isinstance(outcome, Claim):
        with outcome:
            built = build()
            # A claim keeps nobody from publishing, and what they published will do.
            with contextlib.suppress(VersionMismatchError):
                weights = publish(
                    client,
                    name,
                    built,
                    device=device,
                    private=private,
                    metadata=metadata,
                    expected_version=ABSENT,
                )
                return Shared(built, weights)
            outcome = client.open(name)
    with outcome as bundle:
        with meta_parameters():
            model = skeleton()
        return Shared(model, attach(model, bundle, private=private))
