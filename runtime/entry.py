"""`initialize`: from a model and a config to an engine."""

import argparse
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.optim import Optimizer

from . import checkpointing
from .collectives import collectives_for, data_parallel_group, model_parallel_group
from .comm import init_distributed
from .components import build_optimizer, build_scheduler
from .config import BatchSizes, Config, ConfigSource, OffloadConfig, load_config
from .data import Loader
from .engine import Engine
from .errors import ConfigError
from .log import log_dist, warn
from .offload import open_backend
from .sharding.model import ShardedModel
from .training.elementwise import granularity
from .training.optimizer import ZeroOptimizer
from .training.trainer import Trainer, check_optimizer


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Optimizer | Callable[[list[Any]], Optimizer] | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
    config: ConfigSource | None = None,
    config_params: ConfigSource | None = None,
) -> tuple[Engine, ZeroOptimizer | None, Loader | None, Any]:
    """Shard `model` in place, and return (engine, optimizer, data loader, scheduler). Call it on every rank.

    An optimizer or scheduler that is passed in, or a function that builds one, wins over the config's.
    """
    if not isinstance(model, nn.Module) or isinstance(model, Engine | nn.parallel.DistributedDataParallel):
        raise ConfigError("initialize needs the plain torch module, by keyword: initialize(model=model, config=...).")
    init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    source = _config_source(args, config, config_params)
    settings = load_config(source)
    dp_group = collectives_for(data_parallel_group(mpu))
    batch = settings.batch_sizes(dp_group.size)
    zero = settings.zero_optimization

    # Validate everything before the model is changed.
    basic = _choose_optimizer(optimizer, model_parameters, model, settings)
    if basic is not None:
        divisible = granularity(basic, sharded=zero.stage > 0, trust=settings.zero_allow_untested_optimizer)
        check_optimizer(basic, model, divisible, settings)
        backend = open_backend(zero.optimizer_offload, dp_group.device)
    scheduler = _choose_scheduler(lr_scheduler, basic, settings)

    if zero.zero_hpz_partition_size not in (0, 1, zero.shard_group_size(dp_group.size)):
        warn(
            f"zero_hpz_partition_size is ignored. It needs stage 3, and must divide the {dp_group.size} data-parallel "
            "ranks."
        )

    sharded = ShardedModel(model, settings, dp_group)
    trainer = None
    if basic is not None:
        model_parallel = collectives_for(model_parallel_group(mpu))
        trainer = Trainer(sharded, basic, divisible, backend, settings, batch.accumulation, model_parallel)
    engine = Engine(sharded, trainer, settings, batch, mpu)
    engine.config, engine.lr_scheduler = source, scheduler
    if hasattr(args, "local_rank"):  # DeepSpeed's launcher passes it as an option, and torchrun does not
        args.local_rank = engine.local_rank
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data, collate_fn=collate_fn)
    if settings.activation_checkpointing is not None:
        checkpointing.configure(mpu, settings)
    log_dist(_describe_settings(settings, batch, sharded, trainer, scheduler))
    return engine, engine.optimizer, engine.training_dataloader, scheduler


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add the options that DeepSpeed scripts are started with."""
    group = parser.add_argument_group("ZeRO runtime")
    group.add_argument("--deepspeed", action="store_true", help="has no effect; DeepSpeed scripts check for it")
    group.add_argument("--deepspeed_config", help="the JSON config file, which initialize(args=args) reads")
    return parser


def _config_source(args: Any, *given: ConfigSource | None) -> ConfigSource:
    sources = [source for source in (*given, getattr(args, "deepspeed_config", None)) if source is not None]
    if not sources:
        raise ConfigError("There is no config. Pass config= a dict or a file, or args with --deepspeed_config.")
    if any(source != sources[0] for source in sources):
        raise ConfigError("There is more than one config. Keep one of config, config_params and --deepspeed_config.")
    return sources[0]


def _choose_optimizer(given: Any, params: Iterable[Any] | None, model: nn.Module, config: Config) -> Optimizer | None:
    if given is not None and config.optimizer is not None:
        warn("The config's optimizer is ignored, since one was passed to initialize.")
    if isinstance(given, ZeroOptimizer):
        raise ConfigError("This optimizer belongs to an earlier engine. Build a new one.")
    if isinstance(given, Optimizer):
        return given
    # Copy the groups: the optimizer keeps the dicts that it is given, and the engine replaces their parameters.
    listed = [dict(item) if isinstance(item, dict) else item for item in params or ()]
    if params is None:
        listed = list(model.parameters())
    if given is None and config.optimizer is None:
        return None
    if not listed:
        raise ConfigError("model_parameters is empty. Is it a generator that was already used up?")
    if given is None and config.optimizer is not None:
        return build_optimizer(config.optimizer, listed)
    built = given(listed) if callable(given) else given
    if not isinstance(built, Optimizer):
        raise ConfigError(f"optimizer should be a torch optimizer or a function that builds one, not {built!r}.")
    return built


def _choose_scheduler(given: Any, optimizer: Optimizer | None, config: Config) -> Any:
    if given is None:
        return None if config.scheduler is None or optimizer is None else build_scheduler(config.scheduler, optimizer)
    if config.scheduler is not None:
        warn("The config's scheduler is ignored, since one was passed to initialize.")
    scheduler = given(optimizer) if callable(given) else given
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise ConfigError(
            "lr_scheduler was built on another optimizer and would have no effect. Pass that optimizer as well, "
            "or a function that builds the scheduler from an optimizer."
        )
    return scheduler


def _describe_settings(
    config: Config, batch: BatchSizes, model: ShardedModel, trainer: Trainer | None, scheduler: object
) -> str:
    zero, limits = model.zero, model.limits
    shards = model.shards.values()
    dtypes = sorted({str(shard.weight.dtype).removeprefix("torch.") for shard in shards})
    clipping = f"{config.gradient_clipping:g}" if config.gradient_clipping else "0 (off)"
    if "gradient_clipping" not in config.model_fields_set:
        clipping += " (the default; 0 turns it off)"
    lines = {
        "ZeRO stage": f"{zero.stage}, {model.dp_group.size} data-parallel rank(s) on {model.dp_group.device.type}",
        "parameters": f"{sum(shard.split.numel for shard in shards):,} in {' and '.join(dtypes)}, "
        f"{sum(shard.split.numel for shard in shards if shard.master is not None):,} trained",
        "train_batch_size": f"{batch.total} = {batch.micro} per micro-batch x {batch.accumulation} accumulated "
        f"x {model.dp_group.size} rank(s)",
        "gradient_clipping": clipping,
        "offload_optimizer": _describe_offload(zero.optimizer_offload),
        "offload_param": _describe_offload(zero.param_offload),
        "buckets": f"reduce {limits.reduce:,}, gather {limits.gather:,}, prefetch {limits.prefetch:,}, "
        f"update {limits.update:,} elements",
        "optimizer": "none",
        "scheduler": "none" if scheduler is None else type(scheduler).__name__,
    }
    if model.replica_group.size > 1:
        lines["ZeRO stage"] += f", sharded within groups of {model.shard_group.size}"
    if trainer is not None:
        optimizer, scaler = trainer.updater.optimizer, trainer.scaler
        shown = ("lr", "betas", "eps", "momentum", "weight_decay", "decoupled_weight_decay")
        groups = [", ".join(f"{key}={group[key]}" for key in shown if key in group) for group in optimizer.param_groups]
        lines["optimizer"] = f"{type(optimizer).__name__} ({'; '.join(groups)})"
        if config.loss_scaling.enabled:
            lines["loss scale"] = f"{scaler.scale:g}, {'dynamic' if scaler.dynamic else 'fixed'}"
    if config.torch_autocast.enabled:
        lines["torch_autocast"] = str(config.torch_autocast.dtype)
    return "\n  ".join(["Effective settings:", *(f"{name}: {text}" for name, text in lines.items())])


def _describe_offload(offload: OffloadConfig | None) -> str:
    if offload is None:
        return "none"
    return f"nvme, in {offload.nvme_path}" if offload.device == "nvme" else offload.device
