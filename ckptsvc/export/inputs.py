"""Finding everything that an export is made from: its steps, its base model, and the config files of each."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from ..errors import NotFound, UsageError
from ..formats import ReadOptions, Source, Step, one_model_of_each, open_source, open_step, steps_at
from ..options import ExportOptions
from ..storage import Store
from ..transforms import Context, combine
from ..wording import counted, option, some
from .assets import Assets, find_assets

OpenStep = Callable[[Step, ReadOptions], Source]


class Input(NamedTuple):
    source: Source
    assets: Assets


@dataclass(frozen=True)
class Inputs:
    steps: tuple[Input, ...]  # from the oldest to the newest; several for an average
    base: Input | None
    options: ExportOptions

    @property
    def newest(self) -> Input:
        return self.steps[-1]

    @property
    def all(self) -> list[Input]:
        return [*self.steps, *([self.base] if self.base else [])]

    @property
    def version(self) -> str:
        """A hash of all that decides the values of computed or filled-in tensors. Empty for a plain export."""
        options = self.options
        if not options.combines:
            return ""
        # A config counts by its content, because it may come from a folder that is not otherwise read.
        inputs = [
            (s.catalog.path, s.catalog.version, s.catalog.key, a.configs.model, a.configs.adapter) for s, a in self.all
        ]
        settings = options.merge_lora, options.dequantize, options.weights, options.exclude, len(self.steps)
        return hashlib.sha256(ascii((inputs, settings)).encode()).hexdigest()

    def output_decided_by(self, store: Store) -> tuple[object, ...]:
        """All that an export's bytes depend on, apart from ckptsvc itself."""
        options, (source, assets) = self.options, self.newest
        rules = options.tp_rules and store.file(options.tp_rules)
        return source.catalog.version + self.version, sorted(assets.files.items()), rules, options.given

    def combined(self) -> Input:
        """As one source whose catalog has the files and the checksums of all. It reads nothing."""
        source, assets = self.newest
        if not self.options.combines:
            return self.newest
        base = self.base and Context(self.base.source.catalog, self.options, self.base.assets.configs)
        result = combine([Context(s.catalog, self.options, a.configs) for s, a in self.steps], base)
        catalogs = [input.source.catalog for input in self.all]
        catalog = replace(
            result.source,
            files=tuple(dict.fromkeys(file for catalog in catalogs for file in catalog.files)),
            checksums={file: sums for catalog in catalogs for file, sums in catalog.checksums.items()},
            inputs_version=self.version,
        )
        return Input(replace(source, catalog=catalog), replace(assets, configs=result.configs))


def find_inputs(
    store: Store,
    sources: Sequence[Source],
    options: ExportOptions,
    *,
    open_one: OpenStep | None = None,
    find: Callable[[Store, Sequence[str], ExportOptions, Sequence[str]], Assets] = find_assets,
) -> Inputs:
    """`open_one` opens the steps that the options add to `sources`, and may use a cache.

    If there are several `sources`, all but the last are the final entries of `average_with`, already open.
    """
    open_one = open_one or partial(_open_step, store)
    how_to_read = ReadOptions.of(options)
    unopened = options.average_with[: len(options.average_with) - (len(sources) - 1)]
    sources = [*(_open_model(store, path, how_to_read, open_one) for path in unopened), *sources]
    if options.last is not None:
        if len(sources) > 1:
            raise UsageError(f"{option('last')} takes the steps of one run. Give one source.", option="last")
        sources[:0] = [open_one(step, how_to_read) for step in _steps_before(store, sources[0], options)]
    elif len(sources) == 1 and options.weights != "uniform":
        raise UsageError(f"{option('weights')} needs several sources, or {option('last')}.", option="weights")
    options.weights_of(len(sources))  # raises if their number is wrong
    base = None
    if options.base is not None:
        opened = _open_model(store, options.base, ReadOptions(), open_one)
        base = Input(opened, find_assets(store, opened.asset_dirs, ExportOptions()))
    base_dirs = base.source.asset_dirs if base else ()
    steps = (
        Input(s, find(store, s.asset_dirs, options, base_dirs).or_adapter_config(s.catalog.adapter_config))
        for s in _oldest_first(sources, options)
    )
    return Inputs(tuple(steps), base, options)


def _open_step(store: Store, step: Step, options: ReadOptions) -> Source:
    return open_step(store, step, options=options)


def _open_model(store: Store, path: str, options: ReadOptions, open_one: OpenStep) -> Source:
    """A folder that holds a model means that model, as it does to from_pretrained, even with steps below it."""
    with contextlib.suppress(NotFound):
        source = open_one(Step.at(store, store.absolute(path)), options)
        if all(parameter.weight.shape != (0,) for parameter in source.catalog.stored):  # no stage 3 placeholders
            return source
    return open_source(store, path, options=options)


def earlier_steps(store: Store, source: Source, key: str | None) -> list[Step]:
    """The earlier steps of the source's run, oldest first. `last` averages some of them with it."""
    number, earlier = Step.at(store, source.catalog.path).number(store), {}
    if number is not None and source.asset_dirs:
        with contextlib.suppress(NotFound):
            steps = one_model_of_each(store, steps_at(store, source.asset_dirs[-1]), key)
            # Of a step and its copy or conversion, `steps_at` lists the original last.
            earlier = {n: step for step in steps if (n := step.number(store)) is not None and n < number}
    return [earlier[n] for n in sorted(earlier)]


def _steps_before(store: Store, source: Source, options: ExportOptions) -> list[Step]:
    assert options.last is not None
    own, earlier = Step.at(store, source.catalog.path), earlier_steps(store, source, options.key)
    if len(earlier) < options.last - 1:
        found = (
            f"Its run has {counted(len(earlier), 'step')} before it"
            if own.number(store) is not None
            else "It has no step number"
        )
        raise NotFound(
            f"{option('last', options.last)} needs {counted(options.last - 1, 'step')} before {own.path}. {found}. Ask "
            "for fewer, or name each source.",
            "too_few_steps",
            option="last",
        )
    return earlier[len(earlier) - (options.last - 1) :]


def _oldest_first(sources: list[Source], options: ExportOptions) -> list[Source]:
    """A shell lists step 1000 before step 500. Sources without a step number stay in the order given."""
    if len(sources) == 1 or options.last or any(source.catalog.training.step is None for source in sources):
        return sources
    ordered = sorted(sources, key=lambda source: source.catalog.training.step or 0)
    is_reordered = any(a is not b for a, b in zip(ordered, sources, strict=True))
    if is_reordered and options.weights != "linear" and len(set(options.weights_of(len(sources)))) > 1:
        raise UsageError(
            f"{option('weights')} go from the oldest step to the newest, but the sources are the steps "
            f"{some(source.catalog.training.step for source in sources)}. Give both in the order of the steps.",
            option="weights",
        )
    return ordered
