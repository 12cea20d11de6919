"""The settings that the runtime acts on. Names and defaults are those of DeepSpeed 0.20."""

import math
import sys
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from ckptsvc.offload import offload_device

from ..errors import ConfigError

_DTYPES = {
    **dict.fromkeys(("fp32", "float32", "float"), torch.float32),
    **dict.fromkeys(("fp16", "float16", "half"), torch.float16),
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
}


def _as_number(value: Any) -> Any:
    """A number that was saved as text, such as "5e8", as that number. Anything else stays as it is."""
    if isinstance(value, str):
        for parse in (int, float):
            try:
                return parse(value)
            except ValueError:
                continue
    return value


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return _as_number(value)


def _count(value: Any) -> Any:
    number = _number(value)
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _none_if_infinite(value: Any) -> Any:
    text = value.partition(",")[0] if isinstance(value, str) else value  # Hjson reads `Infinity,` as text
    return None if _as_number(text) == math.inf else value


def _size(value: Any) -> Any:
    # Scripts compute sizes such as 0.9 * hidden * hidden, so a fraction is rounded down.
    number = _number(value)
    return int(min(number, sys.maxsize)) if isinstance(number, float) and number >= 1 else number


def _argument(value: Any) -> Any:
    """An optimizer or scheduler argument. Quoted numbers and booleans are converted, and 1e3 becomes an int."""
    if isinstance(value, list | tuple):
        return [_argument(item) for item in value]
    if _lower(value) in ("true", "false"):
        return _lower(value) == "true"
    number = _as_number(value)
    if isinstance(number, float) and not math.isfinite(number):
        raise ValueError("it should be a finite number")
    return _count(number) if isinstance(number, float) and number > 1 else number


def _dtype(value: Any) -> torch.dtype:
    name = str(value).strip().lower().removeprefix("torch.")
    if name not in _DTYPES:
        raise ValueError("it should be fp32, fp16 or bf16")
    return _DTYPES[name]


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


Count = Annotated[int, BeforeValidator(_count), Field(ge=0)]
PositiveCount = Annotated[int, BeforeValidator(_count), Field(gt=0)]
Size = Annotated[int, BeforeValidator(_size), Field(ge=0)]
Amount = Annotated[float, BeforeValidator(_number), Field(ge=0, allow_inf_nan=False)]
Dtype = Annotated[torch.dtype, BeforeValidator(_dtype)]
Names = Annotated[tuple[str, ...], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)]


class Block(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, arbitrary_types_allowed=True)


class OffloadConfig(Block):
    device: Annotated[Literal["none", "cpu", "nvme"], BeforeValidator(_lower)] = "none"
    nvme_path: Annotated[Path | None, BeforeValidator(lambda path: path or None)] = None
    pin_memory: bool = True

    @model_validator(mode="after")
    def _check_path(self) -> "OffloadConfig":
        if self.device == "nvme" and self.nvme_path is None:
            raise ValueError('device "nvme" needs nvme_path, a folder for the offload files')
        return self


class LeafModuleConfig(Block):
    classes: Names = ("MixtralSparseMoeBlock", "Qwen2MoeSparseMoeBlock", "Qwen3MoeSparseMoeBlock")
    names: Names = ()
    name_suffixes: Names = ()


class ZeroConfig(Block):
    stage: Annotated[Literal[0, 1, 2, 3], BeforeValidator(_count)] = 0
    offload_optimizer: OffloadConfig = OffloadConfig()
    offload_param: OffloadConfig = OffloadConfig()
    reduce_bucket_size: Annotated[Size, Field(gt=0)] = 500_000_000
    allgather_bucket_size: Size = 500_000_000
    sub_group_size: Size = 1_000_000_000
    overlap_comm: bool = True
    stage3_prefetch_bucket_size: Size = 50_000_000
    stage3_param_persistence_threshold: Size = 100_000
    stage3_model_persistence_threshold: Size = sys.maxsize
    stage3_max_live_parameters: Size = 1_000_000_000
    stage3_max_reuse_distance: Size = 1_000_000_000
    stage3_gather_16bit_weights_on_model_save: bool = False
    leaf_module: LeafModuleConfig = LeafModuleConfig()
    zero_hpz_partition_size: Count = 1

    def shard_group_size(self, ranks: int) -> int:
        """How many of the data-parallel ranks each parameter is cut across."""
        size = self.zero_hpz_partition_size
        return size if self.stage == 3 and size > 1 and ranks % size == 0 else ranks

    @property
    def optimizer_offload(self) -> OffloadConfig | None:
        """How masters, optimizer state and gradient shards are offloaded; None if they are not."""
        return self._in_effect("optimizer", self.offload_optimizer)

    @property
    def param_offload(self) -> OffloadConfig | None:
        """How parameter shards are offloaded; None if they are not."""
        return self._in_effect("param", self.offload_param)

    def _in_effect(self, what: Literal["optimizer", "param"], offload: OffloadConfig) -> OffloadConfig | None:
        config = {"zero_optimization": {f"offload_{what}": {"device": offload.device}}}
        return None if offload_device(config, what, self.stage) == "none" else offload


class Fp16Config(Block):
    enabled: bool = False
    auto_cast: bool = False
    loss_scale: Amount = 0
    initial_scale_power: Annotated[Count, Field(le=127)] = 16
    loss_scale_window: PositiveCount = 1000
    hysteresis: Count = 2
    consecutive_hysteresis: bool = False
    min_loss_scale: Amount = 1


class Bf16Config(Block):
    enabled: bool = False


class AutocastConfig(Block):
    enabled: bool = False
    dtype: Dtype = torch.bfloat16


class DataTypesConfig(Block):
    grad_accum_dtype: Dtype | None = None
    buffer_dtype: Dtype | None = None


class ActivationConfig(Block):
    partition_activations: bool = False
    cpu_checkpointing: bool = False
    synchronize_checkpoint_boundary: bool = False
    profile: bool = False


class Component(Block):
    """An optimizer or a scheduler. Its `params` are checked against the class when it is built."""

    type: str
    params: dict[str, Annotated[Any, BeforeValidator(_argument)]] = {}


class BatchSizes(NamedTuple):
    total: int
    micro: int
    accumulation: int


class Config(Block):
    train_batch_size: PositiveCount | None = None
    train_micro_batch_size_per_gpu: PositiveCount | None = None
    gradient_accumulation_steps: PositiveCount | None = None
    gradient_clipping: Amount = 1.0
    optimizer: Component | None = None
    scheduler: Component | None = None
    zero_optimization: ZeroConfig = ZeroConfig()
    zero_allow_untested_optimizer: bool = False
    fp16: Fp16Config = Fp16Config()
    bf16: Bf16Config = Bf16Config()
    torch_autocast: AutocastConfig = AutocastConfig()
    data_types: DataTypesConfig = DataTypesConfig()
    communication_data_type: Dtype | None = None
    activation_checkpointing: ActivationConfig | None = None
    steps_per_print: Annotated[PositiveCount | None, BeforeValidator(_none_if_infinite)] = None
    wall_clock_breakdown: bool = False
    dataloader_drop_last: bool = False

    @model_validator(mode="after")
    def _check_precision(self) -> "Config":
        if self.fp16.enabled and self.bf16.enabled:
            raise ValueError("fp16.enabled and bf16.enabled are both true. Choose one")
        return self

    @property
    def dtype(self) -> torch.dtype | None:
        """What floating parameters are cast to; None if they stay as they are."""
        return torch.float16 if self.fp16.enabled else torch.bfloat16 if self.bf16.enabled else None

    @property
    def loss_scaling(self) -> Fp16Config:
        """The fp16 block, switched on also when autocast computes in fp16."""
        if self.torch_autocast.enabled and self.torch_autocast.dtype == torch.float16:
            return self.fp16.model_copy(update={"enabled": True})
        return self.fp16

    def batch_sizes(self, ranks: int) -> BatchSizes:
        """Work out the missing ones of the three batch settings for `ranks` data-parallel ranks."""
        total, micro = self.train_batch_size, self.train_micro_batch_size_per_gpu
        accumulation = self.gradient_accumulation_steps
        if micro is None:
            if total is None:
                raise ConfigError(
                    'Set train_micro_batch_size_per_gpu or train_batch_size to a number ("auto" has no default here).'
                )
            micro = max(1, total // ((accumulation or 1) * ranks))
        if accumulation is None:
            accumulation = max(1, (total or 0) // (micro * ranks))
        product = micro * accumulation * ranks
        if total not in (None, product):
            raise ConfigError(
                f"train_batch_size is {total}, but train_micro_batch_size_per_gpu ({micro}) x "
                f"gradient_accumulation_steps ({accumulation}) x data-parallel ranks ({ranks}) is {product}. "
                "Change one of them, or leave train_batch_size out."
            )
        return BatchSizes(product, micro, accumulation)
