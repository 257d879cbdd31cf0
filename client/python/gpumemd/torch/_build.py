"""Building a model once, however many workers want it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .._client import Client
from .._errors import VersionMismatchError
from .._info import ABSENT
from .._waiting import Claim, open_or_claim
from ._attach import attach
from ._publish import publish
from ._slots import standing_for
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
    client._connection.mapper.connect()  # Fails, if it must, before anything is built.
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


@contextlib.contextmanager
def meta_parameters() -> Iterator[None]:
    """Modules that this thread builds in the block have their parameters on the meta device.

    Unlike under `torch.device("meta")`, their buffers are real, so any module's are right.
    """
    thread = threading.current_thread()
    replacements = WeakIdKeyDictionary()  # So that a parameter given to two modules ties them.

    def to_meta(_: nn.Module, __: str, parameter: torch.Tensor) -> torch.Tensor | None:
        if parameter.is_meta or threading.current_thread() is not thread:
            return None
        if parameter not in replacements:
            replacements[parameter] = standing_for(
                parameter, parameter.detach().to("meta"), requires_grad=parameter.requires_grad
            )
        replacement: torch.Tensor = replacements[parameter]
        return replacement

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield
