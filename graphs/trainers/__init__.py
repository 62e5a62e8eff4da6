"""Adapters for trainers. Each is a module named after its library, and is imported only on request."""

from tokenloom.graphs.trainers.steps import optimizer_steps

__all__ = ["optimizer_steps"]
