"""DeepSpeed's keys that have no field in `models.py`, by dotted path, and how each is treated."""

from typing import Any


def _under(block: str, names: str) -> list[str]:
    return [f"{block}.{name}" for name in names.split()]


_ZERO = "zero_optimization"

RENAMED: dict[str, str] = {
    "bfloat16": "bf16",
    f"{_ZERO}.stage3_gather_fp16_weights_on_model_save": "stage3_gather_16bit_weights_on_model_save",
    **{
        f"{_ZERO}.{name}": f"stage3_{name}"
        for name in (
            "prefetch_bucket_size",
            "param_persistence_threshold",
            "model_persistence_threshold",
            "max_live_parameters",
            "max_reuse_distance",
            "gather_16bit_weights_on_model_save",
        )
    },
}
"""Other spellings of a key in the same block."""

DEPRECATED_OFFLOAD: dict[str, str] = {
    f"{_ZERO}.cpu_offload": "offload_optimizer",
    f"{_ZERO}.cpu_offload_param": "offload_param",
}
"""Deprecated switches that mean an offload block with device "cpu"."""

REFUSED: dict[str, tuple[Any, str]] = {
    "amp": (False, "Use fp16, bf16 or torch_autocast instead"),
    "managed_gradient_accumulation": (True, "Call engine.set_gradient_accumulation_boundary instead"),
    "gradient_allreduce_op": ("mean", "Multiply the loss by the number of ranks instead"),
    "data_types.param_dtype": (None, "Set bf16.enabled or fp16.enabled instead"),
    "data_types.keep_in_fp32_modules": (None, "Use torch_autocast, which keeps all parameters in fp32"),
    "tensor_parallel.autotp_size": (1, "Split the model yourself and pass mpu to initialize"),
    "tensor_parallel.tp_size": (1, "Split the model yourself and pass mpu to initialize"),
    "sequence_parallel_size": (1, "Remove it"),
    **dict.fromkeys(
        [
            "compression_training",
            "curriculum_learning",
            "data_efficiency",
            "eigenvalue",
            "elasticity",
            "expert_parallel",
            "hybrid_engine",
            "pipeline",
            "progressive_layer_drop",
            "quantize_training",
            "sparse_attention",
            "weight_quantization",
            "fp16.fp16_master_weights_and_grads",
            *_under("bf16", "bf16_master_weights_and_grads bf16_optimizer_states"),
            *_under(_ZERO, "zenflow reflow zero_quantized_weights zero_quantized_gradients"),
            *_under(_ZERO, "zero_quantized_nontrainable_weights zeropp_loco_param"),
        ],
        (False, "Remove it"),
    ),
}
"""Unsupported features that would change results. Each has the value that means off, and a hint for the error."""

IGNORED: dict[str, Any] = {
    **dict.fromkeys(
        [
            *["aio", "autotuning", "checkpoint", "comet", "comms_logger", "compile", "csv_monitor", "datastates"],
            *["disable_allgather", "disable_python_gc", "dump_state", "flops_profiler", "graph_harvesting"],
            *["log_level", "memory_breakdown", "nebula", "prescale_gradients", "sparse_gradients", "tensorboard"],
            *["timers", "use_data_before_expert_parallelism", "vocabulary_size", "wandb"],
            *["seq_parallel_communication_data_type", "zero_force_ds_cpu_optimizer", "optimizer.legacy_fusion"],
            "bf16.immediate_grad_update",
            "torch_autocast.lower_precision_safe_modules",
            *_under("activation_checkpointing", "contiguous_memory_optimization number_checkpoints"),
            *_under(_ZERO, "round_robin_gradients legacy_stage1 elastic_checkpoint cpu_offload_use_pin_memory"),
            *_under(_ZERO, "mics_hierarchical_params_gather retain_gpu_grad_partition_until_step"),
            *_under(_ZERO, "stage3_module_granularity_threshold stage3_use_all_reduce_for_fetch_params"),
            *_under(_ZERO, "stage3_allgather_sequential parameter_alignment pipeline_loading_checkpoint"),
            *_under(_ZERO, "log_trace_cache_warnings enable_sanity_checks save_muon_momentum_buffer_in_memory"),
            *_under(f"{_ZERO}.offload_param", "buffer_count buffer_size max_in_cpu"),
            *_under(f"{_ZERO}.offload_optimizer", "buffer_count pipeline_read pipeline_write fast_init"),
            *_under(f"{_ZERO}.offload_optimizer", "super_offload cpuadam_cores_perc"),
        ],
        False,
    ),
    **dict.fromkeys(
        [
            *_under("bf16", "check_grad_overflow check_overflow"),
            *_under(_ZERO, "contiguous_gradients reduce_scatter allgather_partitions use_multi_rank_bucket_allreduce"),
            *_under(_ZERO, "compute_grad_norm load_from_fp32_weights ignore_unused_parameters"),
            *_under(_ZERO, "memory_efficient_linear override_module_apply"),
        ],
        True,
    ),
    # Old examples repeat the loss scale settings under bf16, where they mean nothing.
    **dict.fromkeys(_under("bf16", "loss_scale loss_scale_window initial_scale_power hysteresis min_loss_scale"), 0),
    "gradient_predivide_factor": 1,
    f"{_ZERO}.mics_shard_size": -1,
    f"{_ZERO}.offload_optimizer.ratio": 1,
}
"""Keys that cannot change results. Each has the value that matches what the runtime does; others get a warning."""

UNCHECKED_BLOCKS = ("", "activation_checkpointing", "data_types", "torch_autocast")
"""Where DeepSpeed accepts unknown keys, so they only get a warning. "" is the top level."""

NO_DEFAULT = ("optimizer.params.lr", "scheduler.params.warmup_max_lr", "scheduler.params.total_num_steps")
"""Keys for which "auto" is an error, because no default would be right."""
