"""Everything that knows how some program lays out a checkpoint. A format turns a folder into a catalog."""

from .base import ReadOptions
from .locate import Source, open_source, open_step, steps_at
from .steps import Step, walk

__all__ = ["ReadOptions", "Source", "Step", "open_source", "open_step", "steps_at", "walk"]
