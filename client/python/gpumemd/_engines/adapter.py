"""What gpumemd needs to know of an engine."""

import abc
import importlib.metadata
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from .. import __version__
from .checkpoint import Checkpoint
from .ranks import Ranks

Watch = Callable[[Callable[[], nn.Module]], nn.Module]


class Adapter(abc.ABC):
    """How an engine makes one model, on one rank."""

    engine: str
    """The name of its package."""
    logger: logging.Logger
    device: torch.device
    ranks: Ranks
    tag: str
    """For people: the dtype, quantization and rank."""
    recipe: object
    """Plain data, with every setting of the engine that shapes the processed weights."""
    is_draft: bool = False
    """A draft may leave tensors unloaded, for which the engine later gives it the target's."""
    loads_collectively: bool = False
    """Whether `load` exchanges data between the ranks."""

    @property
    def versions(self) -> str:
        engine = importlib.metadata.version(self.engine)
        return f"{self.engine} {engine}, torch {torch.__version__}, gpumemd {__version__}"

    def _tag_of(self, model_config: Any, rank: int, ranks: int) -> str:
        parts = [
            "draft" if self.is_draft else None,
            str(model_config.dtype).removeprefix("torch."),
            model_config.quantization,
            f"rank{rank}of{ranks}" if ranks > 1 else None,
        ]
        return "-".join(filter(None, parts))

    @abc.abstractmethod
    def find_checkpoint(self, model: str | None = None, revision: str | None = None) -> Checkpoint:
        """The files of the engine's model, or of another, downloaded if need be."""

    @abc.abstractmethod
    def load(self, checkpoint: Checkpoint, watch: Watch) -> nn.Module:
        """Loads and processes a model that the engine will not hear of, with its default loader.

        The model is constructed through `watch`.
        """

    @abc.abstractmethod
    def construct(self) -> nn.Module:
        """The model that is to serve, with nothing loaded."""

    @abc.abstractmethod
    def finish(self, model: nn.Module, attributes: Mapping[str, object]) -> None:
        """Sets up the kernels of a model that has just been given processed tensors.

        `attributes` are those that loading gave the model itself. They are set afterwards.
        """
