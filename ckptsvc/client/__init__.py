"""A server's checkpoints and jobs, from Python."""

from .api import Client

__all__ = ["Client"]
