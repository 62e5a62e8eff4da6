"""Adapters for trainers. Each is a module named after its library, and is imported only on request."""

from tokenloom.graphs.trainers.losses import SourceLosses
from tokenloom.graphs.trainers.steps import optimizer_steps

__all__ = ["SourceLosses", "optimizer_steps"]
