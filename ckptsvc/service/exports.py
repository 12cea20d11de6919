"""The files that `convert --optimizer` would write for a checkpoint, planned on demand."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from ..errors import NotFound
from ..export.inputs import find_inputs
from ..export.plan import plan_export, plan_tensors, require_optimizer_state
from ..export.ties import with_proven_ties
from ..formats import Source
from ..formats.plain_torch import names as torch_names
from ..formats.safetensors.conventions import MODEL, OPTIMIZER, OPTIMIZER_JSON, SUFFIX, WEIGHT_STEMS, stem_of
from ..options import ExportOptions
from ..wording import some
from .cache import LRUCache
from .downloads import Download
from .previews import ExportSummary
from .registry import Registry

_TENSORS_KEPT = 200_000  # in all plans, at under 1 kB each
_PLANS_KEPT = 32
_NEVER_SHARDED = 1 << 59


@dataclass(frozen=True)
class PlannedExport:
    downloads: dict[str, Download]  # by file name, sorted
    summary: ExportSummary


class ExportPlans:
    def __init__(self, registry: Registry) -> None:
        self._registry, self._store = registry, registry.store
        self._plans: LRUCache[Any] = LRUCache(_TENSORS_KEPT, _size_of)

    def files(self, source: Source, options: ExportOptions) -> list[Download]:
        optimizer = options.keeps_optimizer and bool(source.catalog.groups) and not source.catalog.optimizer_problem
        return list(self.plan(source, replace(options, optimizer=optimizer and options.to != "torch")).values())

    def file(self, source: Source, options: ExportOptions, name: str) -> Download:
        """The names of unsharded files exist even where `convert` would write numbered shards."""
        if torch_names.stem_of(name):
            options = replace(options, to="torch") if options.to == "safetensors" else options
        elif stem_of(name) not in WEIGHT_STEMS:  # missing weights matter only for the files of weights
            optimizer = name == OPTIMIZER_JSON or stem_of(name) == OPTIMIZER
            options = replace(options, allow_missing=True, optimizer=optimizer)
        if name in (MODEL + SUFFIX, OPTIMIZER + SUFFIX, f"{torch_names.MODEL}.bin"):
            options = replace(options, max_shard_size=_NEVER_SHARDED)
        if (download := self.plan(source, options).get(name)) is None:
            names = some(download.file.name for download in self.files(source, replace(options, allow_missing=True)))
            raise NotFound(f"This checkpoint has no file {name!r}. Choose from: {names}.", "file_not_found")
        return download

    def tensors(self, source: Source, dtype: str | None, key: str | None) -> Download:
        catalog = source.catalog

        def plan() -> Download:
            return Download.of(self._store, catalog, plan_tensors(catalog, dtype), key)

        download: Download = self._plans.get((catalog.path, dtype, key), catalog.version, plan)
        return download

    def plan(self, source: Source, options: ExportOptions) -> dict[str, Download]:
        return self.export(source, options).downloads

    def export(self, source: Source, options: ExportOptions) -> PlannedExport:
        """The plan is cached, because computing an ETag visits every tensor."""
        options = self._registry.with_paths(options)
        inputs = find_inputs(self._store, [source], options, open_one=self._registry.open_step)
        if options.optimizer:
            require_optimizer_state(self._store, source)

        def planned() -> PlannedExport:
            combined, assets = inputs.combined()
            catalog = with_proven_ties(self._store, combined.catalog, options, assets.configs)
            plan = plan_export(catalog, options, assets)
            files = sorted(plan.files, key=lambda file: file.name)
            downloads = {file.name: Download.of(self._store, catalog, file, options.key) for file in files}
            # The catalogs are not kept, since the cache's size counts only the planned tensors.
            return PlannedExport(downloads, ExportSummary.of(plan, inputs, assets.configs))

        found = inputs.newest.assets
        configs = found.adapter_config, repr(found.configs.base_model), found.configs.saved_names
        stamp = source.catalog.version, inputs.version, configs, tuple(found.files.values())
        export: PlannedExport = self._plans.get((source.catalog.path, options), stamp, planned)
        return export


def _size_of(planned: PlannedExport | Download) -> int:
    downloads = planned.downloads.values() if isinstance(planned, PlannedExport) else [planned]
    return max(_TENSORS_KEPT // _PLANS_KEPT, sum(len(download.file.outputs) for download in downloads))
