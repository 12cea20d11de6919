"""Checking that a step's files come from one save. DeepSpeed records no run id, so all else is compared."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ....catalog import DType, Json, Parameter
from ....errors import DamagedCheckpoint
from ....storage import File, Reader
from ...errors import wrong_file
from ...torchfile import TorchFile
from ...torchfile.archive import decode_numbers
from .model_file import ModelFile
from .names import is_shard_name, parts_in, ranks_in
from .optimizer_file import OptimizerFile

Properties = Mapping[str, Json]
_ByteRange = tuple[File, int, int, DType]  # file, offset, size in bytes, dtype

_RANK_KINDS = ("rank", "model-parallel rank")
_SAMPLE_LENGTH = 32
_SAMPLES_PER_RANK = 8
_RANKS_AT_ONCE = 128  # whose samples are fetched from a bucket together
_FEWEST_VALUES_TO_JUDGE = 16
_NO_DUMMY_STEP_SINCE = (0, 13, 2)


def mismatch(file: File, other: File, evidence: str) -> DamagedCheckpoint:
    return wrong_file(file, f"is from another step or run than {other}: {evidence}")


def optimizer_properties(rank: OptimizerFile) -> Properties:
    return {
        "world size": rank.world_size,
        "ZeRO stage": rank.stage,
        "optimizer step": [buffer.scalars.get("step") for buffer in rank.buffers],
        "DeepSpeed version": rank.version,
        "list of states": [{name: p.dtype.name for name, p in buffer.pieces.items()} for buffer in rank.buffers],
        "count of partitions": [buffer.partition_count for buffer in rank.buffers],
        "alignment": rank.gaps,
        "set of hyperparameters": [dict(group.hyperparameters) for group in rank.groups],
        "loss scale": rank.loss_scale,
    }


def run_properties(model: ModelFile) -> Properties:
    return {
        "step": model.step,
        "world size": model.world_size,
        "count of skipped steps": model.skipped_steps,
        "DeepSpeed version": model.version,
        "count of model-parallel ranks": model.model_ranks,
    }


def model_properties(model: ModelFile) -> Properties:
    return {**run_properties(model), "digest of parameter names and shapes": f"{model.layout_digest:08x}"}


def expected_of_tag(tag: str) -> Properties:
    step = tag.removeprefix("global_step")
    return {"step": int(step)} if step.isdecimal() else {}


def require_agreement(ranks: Sequence[tuple[File, Properties]], expected: Properties) -> None:
    """Raise for a file that differs from the majority. In a tie, raise for one that differs from `expected`."""
    for topic in ranks[0][1]:
        # Ranks may share one large value.
        distinct = {id(properties[topic]): properties[topic] for _, properties in ranks}
        texts = {key: json.dumps(value, sort_keys=True) for key, value in distinct.items()}
        values = [texts[id(properties[topic])] for _, properties in ranks]
        votes = Counter(values)
        if len(votes) > 1:
            usual = max(votes, key=lambda value: (votes[value], value == json.dumps(expected.get(topic))))
            odd = next(index for index, value in enumerate(values) if value != usual)
            ours, theirs = _first_difference(ranks[odd][1][topic], ranks[values.index(usual)][1][topic])
            raise mismatch(ranks[odd][0], ranks[values.index(usual)][0], f"its {topic} has {ours} against {theirs}")


def _first_difference(ours: Json, theirs: Json) -> tuple[str, str]:
    if type(ours) is type(theirs) is list and len(ours) == len(theirs):
        return next(_first_difference(a, b) for a, b in zip(ours, theirs, strict=True) if repr(a) != repr(b))
    if type(ours) is type(theirs) is dict and ours.keys() == theirs.keys():
        for key in ours:
            if repr(ours[key]) != repr(theirs[key]):
                return f"{key}={ours[key]}"[:200], f"{key}={theirs[key]}"[:200]
    return str(ours)[:200], str(theirs)[:200]


def require_own_rank(source: TorchFile) -> None:
    """Detect a file that was renamed to another rank's name. A torch.save zip records its original name."""
    saved_as = f"{source.directory.saved_as}.pt" if source.directory else ""
    for kind, rank, named in zip(_RANK_KINDS, ranks_in(saved_as), ranks_in(source.file.name), strict=True):
        if None not in (rank, named) and rank != named:
            raise wrong_file(source.file, f"was written by {kind} {rank} and renamed")
    if is_shard_name(saved_as) and parts_in(saved_as) != parts_in(source.file.name):
        raise wrong_file(source.file, f"was written as {saved_as} and renamed")


def expected_optimizer_step(model: ModelFile) -> int | None:
    if model.step is None:
        return None
    dummy_steps = model.release is not None and model.release < _NO_DUMMY_STEP_SINCE
    return model.step - (model.skipped_steps or 0) + dummy_steps


def compare_with_model(model: ModelFile, rank: OptimizerFile, mismatched: Sequence[File], ranks: int) -> list[str]:
    """Compare the optimizer files with the model file, and raise or return warnings.

    `mismatched` are the ranks whose master weights differ from the model file's weights. Differing weights on all
    ranks, or differing step counters, can each have a harmless cause and give a warning. Both together are an error.
    """
    if 0 < len(mismatched) < ranks:
        raise mismatch(mismatched[0], model.file, "its master weights are not the model's weights")
    steps = [step for buffer in rank.buffers if type(step := buffer.scalars.get("step")) is int]
    expected = expected_optimizer_step(model)
    warnings = []
    # A run that was resumed across release 0.13.2 keeps its dummy step.
    if steps and model.step and expected is not None and max(steps) != expected:
        counters = f"the optimizer is at step {max(steps)}, and the model at step {model.step}"
        if mismatched or max(steps) > model.step + 1:
            raise mismatch(rank.file, model.file, counters)
        warnings.append(
            f"The step counters differ: {counters}. That is right if the run once resumed without its optimizer state "
            "or under another release; otherwise the model and optimizer files are from different saves."
        )
    if mismatched:
        warnings.append(
            f"The master weights differ from the weights in {model.file.name}. Either the script changed the model "
            "after its last step, or that file is from another run. The masters are used."
        )
    return warnings


def find_mismatched_ranks(parameters: Iterable[Parameter], reader: Reader) -> tuple[list[File], int]:
    """The ranks whose sampled master weights differ from the model's weights, and the number of ranks compared.

    This detects a shard of another run at the same step, and one of another step if the optimizer has no counter.
    """
    held: dict[File, list[tuple[Parameter, int]]] = {}
    for parameter in parameters:
        if parameter.working_copy is not None:
            for fragment in parameter.weight.fragments():
                held.setdefault(fragment.file, []).append((parameter, fragment.start))
    files, verdicts = list(held), {}
    for at in range(0, len(files), _RANKS_AT_ONCE):
        batch = {file: list(_samples(held[file])) for file in files[at : at + _RANKS_AT_ONCE]}
        reader.prefetch(run[:3] for samples in batch.values() for sample in samples for run in sample)
        for file, samples in batch.items():
            same = [equal for sample in samples for equal in _compare_sample(*sample, reader)]
            if len(same) >= _FEWEST_VALUES_TO_JUDGE:
                verdicts[file] = sum(same) >= len(same) / 2
    return [file for file, agrees in verdicts.items() if not agrees], len(verdicts)


def _samples(starts: list[tuple[Parameter, int]]) -> Iterator[tuple[_ByteRange, _ByteRange]]:
    """The first elements of a few of a rank's fragments, in the master and in the model's copy."""
    for parameter, start in starts[:: math.ceil(len(starts) / _SAMPLES_PER_RANK)]:
        master, copy = parameter.weight, parameter.working_copy
        assert copy is not None
        exact = next(master.fragments(start, min(start + _SAMPLE_LENGTH, master.numel)), None)
        rounded = next(copy.fragments(start, start + exact.stop - exact.start), None) if exact else None
        if exact and rounded and exact.strides is None and rounded.strides is None:
            count = rounded.stop - rounded.start
            yield (
                (exact.file, exact.offset, count * master.dtype.size, master.dtype),
                (rounded.file, rounded.offset, count * copy.dtype.size, copy.dtype),
            )


def _compare_sample(master: _ByteRange, copy: _ByteRange, reader: Reader) -> list[bool]:
    exact, rounded = (decode_numbers(reader.read(*run[:3]), run[3]) for run in (master, copy))
    # Zeros are equal in every run, so they prove nothing. NaN and infinity are reported by `verify`.
    pairs = [(a, b) for a, b in zip(exact, rounded, strict=False) if (a or b) and math.isfinite(a) and math.isfinite(b)]
    return [math.isclose(a, b, rel_tol=2**-7, abs_tol=2**-24) for a, b in pairs]
