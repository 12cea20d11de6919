"""The settings of the resuming run that decide the layout of its checkpoint."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, field
from typing import Any

from ....catalog import Catalog, DType, Json, Training
from ....errors import ExportRefused, UsageError
from ....offload import offload_device
from ....wording import option
from ...torchfile.fields import lookup
from ..batch_size import configured_batch, global_batch_size, nearest_batch

_DTYPES = {"bf16": DType.BF16, "fp16": DType.F16, "fp32": DType.F32}
_ZERO = "zero_optimization"
_DEFAULT_SUB_GROUP_SIZE = 10**9
_KERNEL_ADAMS = ("adam", "adamw")


@dataclass
class Target:
    world_size: int
    stage: int
    precision: str
    config: dict[str, Any]  # the given one, or else the source's
    settings: dict[str, Json] = field(default_factory=dict)  # what the run must have, by dotted key
    warnings: list[str] = field(default_factory=list)

    @property
    def dtype(self) -> DType:
        return _DTYPES[self.precision]

    @property
    def offloads(self) -> bool:
        return offload_device(self.config, "optimizer", self.stage) != "none"

    @property
    def uses_bf16_optimizer(self) -> bool:
        """DeepSpeed has another optimizer class for this case, which neither reorders nor pads parameters."""
        accumulates_in_fp32 = lookup(self.config, "data_types", "grad_accum_dtype") == "fp32"
        return (self.stage, self.precision) == (1, "bf16") and accumulates_in_fp32 and not self.offloads

    @property
    def uses_own_adam(self) -> bool:
        """Whether the run uses DeepSpeed's Adam kernels rather than torch's Adam."""
        named = str(lookup(self.config, "optimizer", "type")).lower() in _KERNEL_ADAMS
        if named:
            return not lookup(self.config, "optimizer", "params", "torch_adam")
        return self.offloads and self.config.get("zero_force_ds_cpu_optimizer") is not False

    @property
    def round_robin(self) -> bool:
        return bool(self.settings.get(f"{_ZERO}.round_robin_gradients"))

    @property
    def alignment(self) -> int:
        """In elements."""
        return 16 // self.dtype.size if self.settings.get(f"{_ZERO}.parameter_alignment") else 1

    @property
    def sub_group_size(self) -> int:
        return int(self.settings[f"{_ZERO}.sub_group_size"])

    @property
    def splits_by_dtype(self) -> bool:
        """Whether parameters can stay in fp32 in a 16-bit run, each dtype in sub-groups of its own."""
        offloads_weights = offload_device(self.config, "param", self.stage) != "none"
        return self.stage == 3 and self.precision != "fp32" and not offloads_weights

    @property
    def fp32_patterns(self) -> list[str] | None:
        """None where the model's own class decides which parameters stay in fp32."""
        patterns = lookup(self.config, "data_types", "keep_in_fp32_modules")
        return [f"*{pattern}*" for pattern in patterns] if type(patterns) is list else None

    def full_config(self) -> dict[str, Any]:
        config = copy.deepcopy(self.config)
        config.pop("bfloat16", None)
        for key, value in self.settings.items():
            *blocks, last = key.split(".")
            block = config
            for name in blocks:
                if type(block.get(name)) is not dict:
                    block[name] = {}
                block = block[name]
            block[last] = value
        return config


def plan_target(catalog: Catalog, world_size: int | None, stage: int | None, given: dict[str, Any] | None) -> Target:
    """Without a `given` config, the source's config is used."""
    assert world_size is not None
    _require_no_expert_layers(catalog)
    training = catalog.training
    config = dict(training.config) if given is None else given
    if given is not None:
        _require_supported(given)
    target = Target(world_size, _stage(training, stage, given), _precision(training, given), config)
    settings = target.settings
    settings[f"{_ZERO}.stage"] = target.stage
    if target.stage == 3:
        size = _count(config, _ZERO, "sub_group_size")
        settings[f"{_ZERO}.sub_group_size"] = size or _DEFAULT_SUB_GROUP_SIZE
    elif target.uses_bf16_optimizer:
        settings["data_types.grad_accum_dtype"] = "fp32"
    else:
        settings[f"{_ZERO}.round_robin_gradients"] = bool(_flag(config, _ZERO, "round_robin_gradients"))
        if _flag(config, _ZERO, "parameter_alignment"):  # releases before 0.20 reject the key, whatever its value
            settings[f"{_ZERO}.parameter_alignment"] = True
    if offload_device(config, "optimizer", target.stage) == "nvme":
        settings[f"{_ZERO}.offload_optimizer.device"] = "cpu"
        target.warnings.append(
            "The output has no swap files, so the run must offload its optimizer to the CPU, not NVMe."
        )
    if given is None and _count(config, _ZERO, "mics_shard_size"):
        settings[f"{_ZERO}.mics_shard_size"] = -1
    if given is None and (_count(config, "tensor_parallel", "autotp_size") or 1) > 1:
        settings["tensor_parallel.autotp_size"] = 0
    if given is None and lookup(config, "checkpoint", "load_universal"):
        settings["checkpoint.load_universal"] = False
    settings |= {f"{precision}.enabled": precision == target.precision for precision in ("bf16", "fp16")}
    if training.precision not in (None, target.precision) and (training.config or training.precision != "fp32"):
        target.warnings.append(f"The run trained in {training.precision}, and the config asks for {target.precision}.")
    _plan_batch(target, training, given)
    return target


def _require_no_expert_layers(catalog: Catalog) -> None:
    if catalog.format == "deepspeed" and (
        "expert" in catalog.training.model_parallel
        or any("deepspeed_moe." in name or name.endswith(".experts.w1") for name in catalog.parameters)
    ):
        raise ExportRefused(
            f"{catalog.path} was saved with expert layers of DeepSpeed's, which it loads from files that reshard does "
            f"not write. To move its state by parameter name, use {option('to', 'dcp')}.",
            "not_data_parallel",
        )


def _require_supported(given: dict[str, Any]) -> None:
    if type(given.get(_ZERO, {})) is not dict:
        raise _bad_config(f'must have an object for {_ZERO}, such as {{"stage": 2}}.')
    refused = {
        "NVMe offload of the optimizer": offload_device(given, "optimizer", stage=3) == "nvme",
        "MiCS": _count(given, _ZERO, "mics_shard_size"),
        "checkpoint.load_universal": _flag(given, "checkpoint", "load_universal"),
        "tensor parallelism": (_count(given, "tensor_parallel", "autotp_size") or 1) > 1,
        "expert parallelism": _flag(given, "expert_parallel", "enabled"),
    }
    if feature := next((feature for feature, asked in refused.items() if asked), None):
        raise _bad_config(f"asks for {feature}, which reshard cannot write a checkpoint for. Remove it.")


def _stage(training: Training, stage: int | None, given: dict[str, Any] | None) -> int:
    configured = lookup(given, _ZERO, "stage")
    configured = None if configured in (None, "auto") else _count(given, _ZERO, "stage") or 0
    if None not in (stage, configured) and stage != configured:
        raise _bad_config(f"has stage {configured}, and {option('stage')} is {stage}. Make them agree.")
    if given is not None and stage is None and lookup(given, _ZERO, "stage") is None:
        raise _bad_config(f"has no {_ZERO}.stage, so DeepSpeed would run without ZeRO. Add it.")
    chosen = next((choice for choice in (stage, configured, training.stage) if choice is not None), None)
    if chosen is None:
        message = f"The checkpoint has no ZeRO stage of its own. Give {option('stage')}, or {option('ds_config')}."
        raise UsageError(message, option="stage")
    if type(chosen) is not int or chosen not in (1, 2, 3):
        message = f"reshard writes ZeRO stages 1, 2 and 3, not stage {chosen!r}. Choose one with {option('stage')}."
        raise UsageError(message, option="stage")
    return chosen


def _precision(training: Training, given: dict[str, Any] | None) -> str:
    """The Hugging Face Trainer fills in "auto", which is assumed to mean the source's precision."""
    before = training.precision if training.precision in _DTYPES else "fp32"
    if given is None:
        return str(before)
    chosen = set()
    for block, precision in (("bf16", "bf16"), ("bfloat16", "bf16"), ("fp16", "fp16")):
        automatic = lookup(given, block, "enabled") == "auto"
        if automatic and before == "fp32" and not training.config:  # FSDP saves fp32 weights in mixed precision too
            raise _bad_config(
                f'has "auto" for {block}.enabled, which the checkpoint does not record. Set true or false.'
            )
        if precision == before if automatic else _flag(given, block, "enabled"):
            chosen.add(precision)
    if len(chosen) > 1:
        raise _bad_config("enables both bf16 and fp16. Choose one.")
    return chosen.pop() if chosen else "fp32"


def _plan_batch(target: Target, training: Training, given: dict[str, Any] | None) -> None:
    """Keep the global batch size by changing the accumulation steps and, if necessary, the micro batch size."""
    sequence_ranks = _count(target.config, "sequence_parallel_size") or 1
    replicas, rest = divmod(target.world_size, sequence_ranks)
    if rest:
        raise UsageError(
            f"The config has a sequence_parallel_size of {sequence_ranks}, and {option('world_size')} must be a "
            f"multiple of it. Count all the ranks, or give another config as {option('ds_config')}.",
            option="world_size",
        )
    if not (size := global_batch_size(training)):
        target.warnings.append("The checkpoint does not record its batch size, so no accumulation is suggested.")
        return
    asked, micro = configured_batch(given or {}, target.world_size)
    batch = nearest_batch(size, replicas, micro or configured_batch(training.config, training.world_size)[1])
    target.settings |= {
        "train_micro_batch_size_per_gpu": batch.micro,
        "gradient_accumulation_steps": batch.accumulation,
        "train_batch_size": batch.size,
    }
    if batch.size != size:
        target.warnings.append(
            f"The global batch size of {size:,} does not divide over {replicas:,} ranks. The settings give the "
            f"nearest, {batch.size:,}."
        )
    elif asked not in (None, size):
        target.warnings.append(f"The config gives a global batch size of {asked:,}, but the run had {size:,}.")


def _bad_config(problem: str) -> UsageError:
    return UsageError(f"The config given as {option('ds_config')} {problem}", option="ds_config")


def _count(config: Any, *path: str) -> int | None:
    """None for what is absent, "auto" or not positive. DeepSpeed takes 1e9 and "1000" as whole numbers too."""
    value = lookup(config, *path)
    if value in (None, "auto"):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if type(value) is bool or not number.is_integer():
        raise UsageError(f"The DeepSpeed config has {value!r} for {'.'.join(path)}, which must be a whole number.")
    return int(number) if number > 0 else None


def _flag(config: Any, *path: str) -> bool | None:
    value = lookup(config, *path)
    if value not in (None, True, False):
        raise UsageError(f"The DeepSpeed config has {value!r} for {'.'.join(path)}, which must be true or false.")
    return None if value is None else bool(value)
