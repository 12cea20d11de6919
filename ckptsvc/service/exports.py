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
from .downloads import Offer
from .recent import Recent

_TENSORS_KEPT = 200_000  # in all plans, at under 1 kB each
_PLANS_KEPT = 32
_NEVER_SHARDED = 1 << 59


class Exports:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._plans: Recent[dict[str, Offer]] = Recent(_TENSORS_KEPT, _weight)

    def files(self, source: Source, options: ExportOptions) -> list[Offer]:
        optimizer = bool(source.catalog.groups) and not source.catalog.optimizer_problem
        return list(self.plan(source, replace(options, optimizer=optimizer)).values())

    def file(self, source: Source, options: ExportOptions, name: str) -> Offer:
        """The one-file form is always there, also where `convert` would write numbered shards."""
        if stem_of(name) not in (MODEL, ADAPTER):  # weights that were never stored make no other file incomplete
            options = replace(
                options, allow_missing=True, optimizer=name == OPTIMIZER_JSON or stem_of(name) == OPTIMIZER
            )
        if name in (MODEL + SUFFIX, OPTIMIZER + SUFFIX):
            options = replace(options, max_shard_size=_NEVER_SHARDED)
        if (offer := self.plan(source, options).get(name)) is None:
            names = some(offer.file.name for offer in self.files(source, replace(options, allow_missing=True)))
            raise NotFound(f"This checkpoint has no file {name!r}. Choose from: {names}.", "file_not_found")
        return offer

    def plan(self, source: Source, options: ExportOptions) -> dict[str, Offer]:
        """By name, in order. Offers are kept, since an ETag takes a pass over the tensors."""
        catalog, assets = source.catalog, find_assets(self._store, source.asset_dirs, options)
        if options.optimizer:
            require_optimizer_state(self._store, source)

        def offers() -> dict[str, Offer]:
            files = sorted(plan_export(catalog, options, assets).files, key=lambda file: file.name)
            return {file.name: Offer.of(self._store, catalog, file, options.key) for file in files}

        stamp = catalog.version, assets.adapter_config, repr(assets.configs.base_model), *assets.files.values()
        return self._plans.get((catalog.path, options), stamp, offers)


def _weight(offers: dict[str, Offer]) -> int:
    return max(_TENSORS_KEPT // _PLANS_KEPT, sum(len(offer.file.outputs) for offer in offers.values()))
