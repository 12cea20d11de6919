"""The files that `convert --optimizer` would write for a checkpoint, planned on demand."""

from __future__ import annotations

from dataclasses import replace

from ..errors import NotFound
from ..export.assets import find_assets
from ..export.plan import plan_export, require_optimizer_state
from ..formats import Source
from ..formats.safetensors.conventions import ADAPTER, MODEL, OPTIMIZER, OPTIMIZER_JSON, SUFFIX, stem_of
from ..options import ExportOptions
from ..storage import Store
from ..wording import some
from .cache import LRUCache
from .downloads import Download

_TENSORS_KEPT = 200_000  # in all plans, at under 1 kB each
_PLANS_KEPT = 32
_NEVER_SHARDED = 1 << 59


class ExportPlans:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._plans: LRUCache[dict[str, Download]] = LRUCache(_TENSORS_KEPT, _size_of)

    def files(self, source: Source, options: ExportOptions) -> list[Download]:
        optimizer = bool(source.catalog.groups) and not source.catalog.optimizer_problem
        return list(self.plan(source, replace(options, optimizer=optimizer)).values())

    def file(self, source: Source, options: ExportOptions, name: str) -> Download:
        """`model.safetensors` and `optimizer.safetensors` exist even where `convert` would write numbered shards."""
        if stem_of(name) not in (MODEL, ADAPTER):  # missing weights matter only for the files of weights
            options = replace(
                options, allow_missing=True, optimizer=name == OPTIMIZER_JSON or stem_of(name) == OPTIMIZER
            )
        if name in (MODEL + SUFFIX, OPTIMIZER + SUFFIX):
            options = replace(options, max_shard_size=_NEVER_SHARDED)
        if (download := self.plan(source, options).get(name)) is None:
            names = some(download.file.name for download in self.files(source, replace(options, allow_missing=True)))
            raise NotFound(f"This checkpoint has no file {name!r}. Choose from: {names}.", "file_not_found")
        return download

    def plan(self, source: Source, options: ExportOptions) -> dict[str, Download]:
        """The downloads by file name, sorted. They are cached, because computing an ETag visits every tensor."""
        catalog, assets = source.catalog, find_assets(self._store, source.asset_dirs, options)
        if options.optimizer:
            require_optimizer_state(self._store, source)

        def downloads() -> dict[str, Download]:
            files = sorted(plan_export(catalog, options, assets).files, key=lambda file: file.name)
            return {file.name: Download.of(self._store, catalog, file, options.key) for file in files}

        stamp = catalog.version, assets.adapter_config, repr(assets.configs.base_model), *assets.files.values()
        return self._plans.get((catalog.path, options), stamp, downloads)


def _size_of(downloads: dict[str, Download]) -> int:
    return max(_TENSORS_KEPT // _PLANS_KEPT, sum(len(download.file.outputs) for download in downloads.values()))
