"""`ckptsvc.reshard`: writing a data-parallel checkpoint again, for DeepSpeed to resume at another world size or stage.

The work is imported on the call, since a plain conversion must not wait for it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ..checkpoint import read_options
from ..errors import UsageError
from ..formats import open_source
from ..options import ExportOptions, PathLike, as_path
from ..storage import Store, urls

if TYPE_CHECKING:
    from ..progress import Progress
    from .command import Resharded


def reshard(
    source: PathLike,
    output: PathLike,
    *,
    world_size: int,
    stage: int | None = None,
    ds_config: PathLike | None = None,
    tag: str | None = None,
    step: int | None = None,
    shard_dirs: Iterable[PathLike] = (),
    key: str | None = None,
    fsync: bool = True,
    progress: Progress | None = None,
) -> Resharded:
    """Write a new run folder, from which DeepSpeed's `load_checkpoint` resumes on `world_size` ranks.

    The keywords are the options of `ckptsvc reshard`, and `progress` is called as by `convert`.
    """
    from ..settings_file import read_settings
    from .command import write_resharded
    from .target import plan_target

    folder = as_path(output)
    if folder == "-" or urls.is_url(folder):
        raise UsageError(f"{folder} is not a local path. Give the folder to write, which DeepSpeed will load from.")
    store = Store()
    given = None if ds_config is None else read_settings(store, as_path(ds_config), "--ds-config")
    opened = open_source(store, as_path(source), tag, step, read_options(ExportOptions.of(locals())))
    target = plan_target(opened.catalog, world_size, stage, given)
    return write_resharded(store, opened, target, urls.absolute(folder), fsync, progress)
