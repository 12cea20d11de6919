"""Joining the state dicts of the tensor-parallel ranks into the model's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ....catalog import WEIGHT, Parameter, Tensor, Tile, TilingError, tiled
from ....errors import Unsupported
from ....reading import TensorReader
from ....reading.samples import samples_equal
from ....storage import File
from ....wording import counted, option, some
from ..contents import with_replicas
from ..files.consistency import mismatch
from ..state_dict import StateDict
from .join_rules import RULES_FILE, Copies, Implied, RecordedRules, UserRules
from .splits import Split

_UNRECORDED = "the checkpoint does not say"


class TensorParallelJoiner:
    """`files` has one for each tensor-parallel rank. `recorded` is None for a format that records no splits."""

    def __init__(
        self, files: Sequence[File], recorded: RecordedRules | None, user: UserRules, reader: TensorReader, folder: str
    ) -> None:
        self._files = files
        self._user = user
        self._recorded = recorded
        self._reader = reader
        self._folder = folder
        self._drifted: list[str] = []
        self._split_but_equal: list[str] = []
        self._agreeing = 0
        self.optimizer_problem: str | None = None

    def join(self, ranks: Sequence[StateDict]) -> StateDict:
        """Every rank must hold every parameter."""
        first = ranks[0]
        for file, rank in zip(self._files, ranks, strict=True):
            stored = {parameter.name for parameter in rank.parameters.values() if parameter.kind == "trainable"}
            if odd := sorted(stored - first.parameters.keys()):
                raise mismatch(file, self._files[0], f"it alone holds {some(odd, 3)}")
        for name in dict.fromkeys(parameter.name for parameter in first.parameters.values()):
            if lacking := [file for file, rank in zip(self._files, ranks, strict=True) if name not in rank.parameters]:
                raise mismatch(lacking[0], self._files[0], f"it lacks {name}")
        return self.join_by_name(dict.fromkeys(first.parameters, range(len(ranks))), ranks)

    def join_by_name(self, holders: Mapping[str, Sequence[int]], ranks: Sequence[StateDict]) -> StateDict:
        """`holders` has the ranks that hold each name. What one rank alone holds is complete."""
        stored = {name: ranks[numbers[0]].parameters[name].name for name, numbers in holders.items()}
        joined: dict[str, Parameter] = {}
        ambiguous: dict[str, list[str]] = {}  # by reason
        for name in dict.fromkeys(stored.values()):
            pieces = [replace(ranks[number].parameters[name], name=name) for number in holders[name]]
            try:
                joined[name] = self._join(name, pieces) if len(pieces) > 1 else pieces[0]
            except TilingError as problem:
                ambiguous.setdefault(f"the pieces {problem}", []).append(name)
            except ValueError as problem:
                ambiguous.setdefault(str(problem), []).append(name)
        if ambiguous:
            raise self._refusal(ambiguous)
        parameters = {name: joined[stored_name] for name, stored_name in stored.items()}
        warnings = [*(warning for rank in ranks for warning in rank.warnings), *self._warnings()]
        return StateDict(parameters, ranks[0].missing, warnings)

    def _join(self, name: str, pieces: list[Parameter]) -> Parameter:
        if len({piece.weight.dtype for piece in pieces}) > 1:  # stage 0 found a master on only some ranks
            pieces = [replace(piece, weight=piece.working_copy or piece.weight, working_copy=None) for piece in pieces]
        weights = [piece.weight for piece in pieces]
        shapes = [weight.shape for weight in weights]
        is_buffer = pieces[0].kind == "buffer"
        given = self._user.decide(name, shapes)
        rule = given or (self._recorded.decide(name, shapes, is_buffer) if self._recorded else None)
        if isinstance(rule, Split):
            if given and weights[0].numel and samples_equal(weights, self._reader):
                self._split_but_equal.append(name)
            return self._assemble(pieces, rule)
        if rule is Copies.FIRST:
            return pieces[0]
        alike = samples_equal(weights, self._reader)
        if isinstance(rule, Implied):
            if alike and weights[0].numel:
                raise ValueError("the checkpoint implies a split, yet all ranks hold the same values")
            return self._assemble(pieces, rule.split)
        if rule is None and not (is_buffer and alike):
            raise ValueError(_UNRECORDED)
        if alike:
            self._agreeing += pieces[0].kind != "buffer"
            return with_replicas(pieces[0], pieces[1:])
        if rule is not Copies.RECORDED or len(set(shapes)) > 1:
            raise ValueError(
                "it is said to be replicated, but the ranks' copies differ; the rule \"first\" takes rank 0's"
            )
        self._drifted.append(name)
        return pieces[0]

    def _assemble(self, pieces: list[Parameter], split: Split) -> Parameter:
        def whole(parts: Sequence[Tensor | None]) -> Tensor | None:
            fitting = [part for part, p in zip(parts, pieces, strict=True) if part and part.shape == p.weight.shape]
            if len(fitting) < len(pieces):
                return None
            tiles = [Tile(box, fitting[rank], origin) for rank, box, origin in split.blocks]
            return tiled(split.shape, tiles or [Tile.at((0,) * len(split.shape), fitting[0])])

        tensors = {}
        for state in dict.fromkeys(state for piece in pieces for state in piece.tensors):
            if (tensor := whole([piece.tensors.get(state) for piece in pieces])) is not None:
                tensors[state] = tensor
            else:
                self.optimizer_problem = f"the tensor-parallel ranks' {state} is not split like the weights"
        copy = whole([piece.working_copy for piece in pieces])
        return replace(pieces[0], weight=tensors.pop(WEIGHT), states=tensors, working_copy=copy, replicas={})

    def _warnings(self) -> list[str]:
        warnings = [
            f"The rule for {pattern!r} in {self._user.path} applies to nothing." for pattern in self._user.unused
        ]
        if self._drifted and not self._agreeing:
            evidence = f"none of its replicated parameters, such as {self._drifted[0]}, is the same"
            raise mismatch(self._files[-1], self._files[0], evidence)
        if self._drifted:
            warnings.append(
                f"The tensor-parallel ranks' copies of {some(self._drifted, 4)} differ, though they should be the "
                "same. Rank 0's are used."
            )
        if self._split_but_equal:
            warnings.append(
                f"{self._user.path} joins {some(self._split_but_equal, 4)} as split, but all ranks hold the same "
                'values. If that is no coincidence, the rule must be "replicated".'
            )
        if self._recorded and self._recorded.trimmed:
            warnings.append(f"The rows that only pad the vocabulary are left out of {some(self._recorded.trimmed, 4)}.")
        return warnings

    def _refusal(self, ambiguous: dict[str, list[str]]) -> Unsupported:
        count = counted(sum(map(len, ambiguous.values())), "tensor")
        reasons = "; ".join(f"{some(names, 24)} ({reason})" for reason, names in list(ambiguous.items())[:4])
        advice = (
            f"Correct or complete {self._user.path}"
            if self._user.path
            else f"Give a file of rules with {option('tp_rules')}"
        )
        return Unsupported(
            f"{self._folder} was saved with tensor parallelism, and it is unknown how the pieces of {count} join: "
            f"{reasons}. {advice}, which maps names to the dimension that was split, as in "
            f'{{"*.q_proj.weight": 0, "*.o_proj.weight": 1, "*norm.weight": "replicated"}}. '
            f"A {RULES_FILE} in the step folder is used without the option.",
            "join_rules_needed",
            option="tp_rules",
        )
