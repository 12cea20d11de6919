"""How each trainer lays out its checkpoints. A format reads a folder into a catalog, and may plan files from one."""

from .base import ExportRequest, Extras, Format, PlanOptions, ReadOptions, ResumeRequest, UnusedData
from .discovery.locate import Source, one_model_of_each, open_source, open_step, stale_latest, steps_at
from .discovery.models import keys_in, models_of_step
from .discovery.runs import runs_of, steps_of_one_run
from .discovery.steps import LeftOut, Step, saves_without_steps, walk
from .discovery.trainer import damaged_optimizer_file, placeholder_files
from .errors import DEFAULT_KEY
from .registry import format_named, format_of, read_extras, sharded_format
from .run_files import read_model_config

__all__ = [
    "DEFAULT_KEY",
    "ExportRequest",
    "Extras",
    "Format",
    "LeftOut",
    "PlanOptions",
    "ReadOptions",
    "ResumeRequest",
    "Source",
    "Step",
    "UnusedData",
    "damaged_optimizer_file",
    "format_named",
    "format_of",
    "keys_in",
    "models_of_step",
    "one_model_of_each",
    "open_source",
    "open_step",
    "placeholder_files",
    "read_extras",
    "read_model_config",
    "runs_of",
    "saves_without_steps",
    "sharded_format",
    "stale_latest",
    "steps_at",
    "steps_of_one_run",
    "walk",
]
