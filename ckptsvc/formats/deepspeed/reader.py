"""From a step folder's listing to its catalog."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace

from ...catalog import Catalog, Parameter
from ...errors import DamagedCheckpoint
from ...storage import File, Listing, Store
from ...wording import counted, some
from ..base import ReadOptions
from ..torchfile import TorchFiles, fields
from .contents import ShardContents
from .files import consistency
from .files.model_file import ModelFile
from .files.names import StepNames, merge_sequence_ranks, sort_names
from .files.step_files import StepFiles
from .renames import use_state_dict_names
from .state_dict import StateDict, resolve_names
from .zero.model_part import ModelPart


def read_catalog(store: Store, listings: Sequence[Listing], options: ReadOptions) -> Catalog:
    """The first listing is the step folder; any others hold the files of further nodes."""
    with store.reader() as reader:
        return _CatalogReader(StepFiles(store, reader), sort_names(listings), options).catalog()


def peek_step(store: Store, listing: Listing) -> int | None:
    with store.reader() as reader:
        return ModelFile(TorchFiles(reader).open(store.file(*sort_names([listing]).of(0).first_model()))).step


class _CatalogReader:
    """With T tensor-parallel ranks, model-parallel rank m is pipeline stage m // T and tensor-parallel rank m % T.

    A slice is the list of all stages of one tensor-parallel rank.
    """

    def __init__(self, files: StepFiles, names: StepNames, options: ReadOptions) -> None:
        self._files = files
        self._names = names
        self._options = options
        self._consulted: tuple[File, ...] = ()
        self._parts = self._open_parts()
        self._model = self._parts[0].model
        self._tp = self._tensor_degree()
        self._slices = [self._parts[rank :: self._tp] for rank in range(self._tp)]
        self._lacks_masters = not names.universal and all(part.has_lost_optimizer_files for part in self._parts)
        if self._lacks_masters and not options.allow_missing:
            raise self._parts[0].optimizer_files_error(suggest_16_bit=True)

    def catalog(self) -> Catalog:
        contents, state_dict = self._read_universal() if self._names.universal else self._read_shards()
        for part in self._parts:
            part.model.record_checksums()
        degrees = {
            "tensor": self._tp,
            "pipeline": len(self._slices[0]),
            "expert": max(part.experts.degree if part.experts else 1 for part in self._parts),
        }
        training, unread = self._model.training(contents.stage, contents.world_size), self._files.unread_count
        return Catalog(
            format="deepspeed",
            path=self._names.folder,
            files=tuple(self._files.used),
            parameters=state_dict.parameters,
            groups=tuple(contents.groups),
            training=replace(training, model_parallel={kind: n for kind, n in degrees.items() if n > 1}),
            checksums=self._files.opener.checksums,
            missing=state_dict.missing,
            optimizer_problem=contents.optimizer_problem,
            warnings=tuple(dict.fromkeys([*state_dict.warnings, *self._leftovers()])),
            consulted=self._consulted,
            not_checked=f"{counted(unread, 'model file')} with the same pickle as the first" if unread else None,
        )

    def _open_parts(self) -> list[ModelPart]:
        names = self._names
        first = ModelPart(self._files, names.of(0))
        count = first.model.model_ranks
        if count == 1:
            merge_sequence_ranks(names)
        if surplus := [other.infix for mp, other in sorted(names.by_mp.items()) if mp >= count]:
            raise DamagedCheckpoint(
                f"{names.folder} holds files of {some(surplus, 4)}, which the run that wrote {first.model.file.name} "
                "did not have. Move the files of the older save away.",
                "shard_mismatch",
            )
        parts = [first, *(ModelPart(self._files, names.of(mp)) for mp in range(1, count))]
        properties = [(part.model.file, consistency.run_properties(part.model)) for part in parts]
        consistency.require_agreement(properties, consistency.expected_of_tag(os.path.basename(names.folder)))
        return parts

    def _tensor_degree(self) -> int:
        model, count = self._model, len(self._parts)
        degree = fields.count_or_none(fields.lookup(model.tree, "checkpoint_parallel_dimensions", "tp_degree"))
        if degree is None:
            if model.tree["module"] is None and self._names.layers:
                degree = max(self._names.layers) + 1
            else:  # the stages of a pipeline hold different names, and the ranks of one stage the same
                names = [(set(part.model.module), part.model.trainable_names) for part in self._parts]
                degree = next((mp for mp in range(count) if names[mp] != names[0]), count)
        if not degree or count % degree:
            raise fields.malformed(model.file, "the number of tensor-parallel ranks")
        return degree

    def _read_shards(self) -> tuple[ShardContents, StateDict]:
        all_contents, state_dicts = zip(*(self._read_slice(rank) for rank in range(self._tp)), strict=True)
        contents = all_contents[0]
        contents.optimizer_problem = next(filter(None, (other.optimizer_problem for other in all_contents)), None)
        return contents, self._join(state_dicts, contents)

    def _read_slice(self, rank: int) -> tuple[ShardContents, StateDict]:
        stages = self._slices[rank]
        for part in stages:
            part.read_experts(self._tp > 1)
        if len(stages) > 1 or stages[0].model.tree["module"] is None:
            contents = self._place_pipeline(stages, self._names.layers.get(rank, {}))
        else:
            contents = self._place(stages[0])
            use_state_dict_names(stages[0].model, contents, self._files.tensors)
        state_dict = resolve_names(stages[0].model, contents)
        state_dict.warnings = [*contents.warnings, *state_dict.warnings]
        if stages[0].ranks:
            state_dict.warnings += self._compare_with_models(stages, _distinct(state_dict))
        return contents, state_dict

    def _place(self, part: ModelPart) -> ShardContents:
        if self._lacks_masters:
            contents = part.without_optimizer_files()
        elif part.is_partitioned:
            contents = part.place_partitions()
        else:
            from .zero.stage0 import read_unpartitioned, read_unpartitioned_experts

            part.require_unpartitioned()
            if not part.experts:
                return read_unpartitioned(part.model, [part.model.source], self._files.tensors)
            contents = read_unpartitioned_experts(self._files, part)
        if part.experts:
            part.experts.complete(contents)
        return contents

    def _place_pipeline(self, stages: list[ModelPart], layers: dict[int, str]) -> ShardContents:
        from .parallel import pipeline
        from .zero import slice_mappings
        from .zero.stage0 import read_unpartitioned

        files, models, folder = self._files, [part.model for part in stages], self._names.folder
        if self._lacks_masters:
            pipeline.add_layers(files, models, layers, None, folder)
            if any(models[0].key(name) not in models[0].module for model in models for name in model.trainable_names):
                raise stages[0].optimizer_files_error()  # only the masters show which layers are a tied module
            return stages[0].without_optimizer_files()
        if not stages[0].is_partitioned and models[0].tree["module"] is None:
            # Nothing records which layers a stage had, so the optimizers of all stages are matched together.
            for part in stages:
                part.require_unpartitioned()
            pipeline.add_layers(files, models, layers, None, folder)
            return read_unpartitioned(models[0], [model.source for model in models], files.tensors)
        contents = pipeline.join_stages(models, list(map(self._place, stages)), files.tensors)
        pipeline.add_layers(files, models, layers, contents, folder)
        if models[0].is_bf16_pipeline:
            slice_mappings.give_shapes(models[0], contents)
        return contents

    def _compare_with_models(self, stages: list[ModelPart], parameters: list[Parameter]) -> list[str]:
        """Experts are compared separately. Otherwise the other weights could hide a wrong order of expert ranks."""
        first, reader = stages[0], self._files.opener.reader
        experts = {p.name for part in stages if part.experts for p in parameters if part.experts.owns(p.name)}
        warnings = []
        for wanted in dict.fromkeys([False, bool(experts)]):
            mismatched, judged = consistency.find_mismatched_ranks(
                (p for p in parameters if (p.name in experts) == wanted), reader
            )
            if (
                mismatched and first.model.lacks_metadata
            ):  # the order of its parameters was inferred, so a mismatch means that the order is wrong
                raise consistency.mismatch(
                    mismatched[0], first.model.file, "its master weights are not the model's weights"
                )
            warnings += consistency.compare_with_model(first.model, first.ranks[0], mismatched, judged)
        for later in stages[1:]:
            warnings += consistency.compare_with_model(later.model, later.ranks[0], [], 0)
        return warnings

    def _join(self, state_dicts: Sequence[StateDict], contents: ShardContents) -> StateDict:
        if len(state_dicts) == 1:
            return state_dicts[0]
        from .parallel.join_rules import RecordedRules, UserRules
        from .parallel.tensor_parallel import TensorParallelJoiner

        folder = self._names.folder
        rules = UserRules(self._files.store, self._options.tp_rules, folder)
        models = [stages[0].model for stages in self._slices]
        joiner = TensorParallelJoiner(
            [model.file for model in models], RecordedRules(models), rules, self._files.tensors, folder
        )
        joined = joiner.join(state_dicts)
        if rules.path:
            self._consulted = (self._files.store.file(rules.path),)
        contents.optimizer_problem = contents.optimizer_problem or joiner.optimizer_problem
        return joined

    def _read_universal(self) -> tuple[ShardContents, StateDict]:
        """Trained parameters are complete in a universal checkpoint. The others are still in pieces."""
        from .universal import read_universal, require_unscrambled

        folder, models = self._names.universal, [part.model for part in self._slices[0]]
        assert folder is not None
        contents = read_universal(self._files, folder, models, self._tp > 1)
        whole = {parameter.name for parameter in contents.parameters}
        state_dicts = [self._beside_universal(stages, contents) for stages in self._slices]
        if self._tp == 1:
            require_unscrambled(_distinct(state_dicts[0]), self._model, self._files, folder)
            return contents, state_dicts[0]
        require_unscrambled([], self._model, self._files, folder)
        rest = [
            replace(s, parameters={n: p for n, p in s.parameters.items() if p.name not in whole}) for s in state_dicts
        ]
        joined = self._join(rest, contents)
        return contents, replace(joined, parameters=state_dicts[0].parameters | joined.parameters)

    def _beside_universal(self, stages: list[ModelPart], trained: ShardContents) -> StateDict:
        model = stages[0].model
        contents = replace(trained, parameters=list(trained.parameters), missing={})
        if model.frozen_shapes and (frozen := stages[0].compare_model_files(model.world_size or 1)):
            frozen.place(contents)
        if model.tree["module"] is None or not model.tensors.keys() - model.buffer_names:
            model.add_entries(dict.fromkeys(parameter.name for parameter in trained.parameters))
        state_dict = resolve_names(model, contents)
        if model.tree["module"] is None:
            lost = "the universal form of a pipeline holds only what was trained"
            state_dict.missing |= {name: lost for part in stages for name in sorted(part.model.buffer_names)}
            state_dict.warnings.append(f"Any frozen weights are absent, since {lost}.")
        return state_dict

    def _leftovers(self) -> list[str]:
        used = {file.path for file in self._files.used}
        unused = [
            path
            for names in self._names.by_mp.values()
            for group in ({} if self._names.universal else names.rank_models, *names.optimizers.values())
            for paths in group.values()
            for path in paths
            if path not in used
        ]
        listed = some(map(os.path.basename, unused), 4)
        return [f"Ignored, as left over from another save under the same tag: {listed}."] if unused else []


def _distinct(state_dict: StateDict) -> list[Parameter]:
    return list({parameter.name: parameter for parameter in state_dict.parameters.values()}.values())
