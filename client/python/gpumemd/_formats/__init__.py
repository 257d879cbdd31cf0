"""Checkpoints in this process's files, read by the same rules as the daemon reads its own."""

from .checkpoint import Checkpoint

__all__ = ["Checkpoint"]
