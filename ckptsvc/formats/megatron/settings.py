"""A run's settings, from Megatron-LM's `args` or from the YAML config of Megatron-Bridge or NeMo 2."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ... import limits
from ...catalog import Json, Training
from ...documents import plain
from ...storage import File, Store, damaged
from ..torchfile import Opaque
from ..torchfile.values import is_count

# Names of Megatron's config classes and of older releases, with the names that `args` has now.
_RENAMED = {
    "norm_epsilon": "layernorm_epsilon",
    "apply_layernorm_1p": "layernorm_zero_centered_gamma",
    "num_moe_experts": "num_experts",
    "rope_scaling": "use_rope_scaling",
}
_YAML_BYTES = 1 << 20


@dataclass(frozen=True)
class Settings:
    values: Mapping[str, Json] = field(default_factory=dict)  # under the names of `args`

    def count(self, name: str, default: int = 1) -> int:
        value: Any = self.values.get(name)
        return value if is_count(value) and 0 < value <= limits.RANKS else default

    @property
    def tp(self) -> int:
        return self.count("tensor_model_parallel_size")

    @property
    def pp(self) -> int:
        return self.count("pipeline_model_parallel_size")

    @property
    def ep(self) -> int:
        return self.count("expert_model_parallel_size")

    @property
    def expert_tp(self) -> int:
        return self.count("expert_tensor_parallel_size", self.tp)

    @property
    def is_gated(self) -> bool:
        return any(self.values.get(name) for name in ("swiglu", "quick_geglu", "gated_linear_unit"))

    @property
    def has_separate_norms(self) -> bool:
        """Transformer Engine fuses a layer's norms into the linear layers that follow them."""
        return self.values.get("transformer_impl") == "local"

    def training(self, step: Any, ranks: int | None) -> Training:
        values = self.values
        degrees = {"tensor": self.tp, "pipeline": self.pp, "expert": self.ep}
        counts = [value if is_count(value) else None for value in (step, values.get("consumed_train_samples"))]
        world_size, context = self.count("world_size", 0) or ranks, self.count("context_parallel_size", 1)
        data, rest = divmod(world_size or 0, self.tp * self.pp * max(1, context))
        axes = {"pipeline": self.pp, "data": data, "context": context, "tensor": self.tp}
        if values.get("use_tp_pp_dp_mapping"):
            axes = {"data": data} | axes
        is_known = bool(values and data and not rest)
        return Training(
            step=counts[0],
            world_size=world_size,
            precision=next((name for name in ("bf16", "fp16") if values.get(name)), "fp32" if values else None),
            writer="Megatron",
            samples=counts[1],
            model_parallel={kind: degree for kind, degree in degrees.items() if degree > 1},
            model_settings=values,
            mesh={axis: size for axis, size in axes.items() if is_known and (size > 1 or axis == "data")},
        )


def from_args(args: Any, to_plain: Any) -> Settings:
    """`args` is a pickled argparse.Namespace."""
    fields = args.state if type(args) is Opaque else args
    if type(fields) is not dict:
        return Settings()
    values = _renamed({name: to_plain(value) for name, value in fields.items() if type(name) is str})
    if not values.get("group_query_attention"):
        values["num_query_groups"] = values.get("num_attention_heads")
    values["rope_scaling_factor"] = 8.0  # Megatron-LM's GPT builder does not pass this argument on to the model
    return Settings(values)


def from_yaml(store: Store, paths: Sequence[str]) -> tuple[Settings, tuple[File, ...]]:
    """The first of `paths` that exists. Functions, dtypes and enums are read as the text of their `_target_`."""
    path = next(filter(store.exists, paths), None)
    if path is None:
        return Settings(), ()
    import yaml

    file = store.file(path)
    if file.size > _YAML_BYTES:
        raise limits.exceeded(file, "bytes of YAML", _YAML_BYTES)
    try:
        with store.reader() as reader:
            document = plain(yaml.safe_load(reader.read_document(file)))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise damaged(file, f"is not plain YAML ({' '.join(str(error).split())[:200]})") from None
    model = (document.get("model") or document.get("config")) if type(document) is dict else None
    if type(model) is not dict:
        raise damaged(file, "has no `model` or `config` section")
    values = _renamed({name: _target(value) for name, value in model.items()})
    activation = str(values.get("activation_func"))
    values["swiglu"] = bool(values.get("gated_linear_unit")) and activation.endswith("silu")
    values["untie_embeddings_and_output_weights"] = not values.get("share_embeddings_and_output_weights")
    values["max_position_embeddings"] = values.get("max_position_embeddings") or values.get("seq_length")
    values["bf16"] = values.get("bf16") or str(values.get("params_dtype")).endswith("bfloat16")
    if "local" in str(values.get("transformer_layer_spec")):
        values["transformer_impl"] = "local"
    return Settings(values), (file,)


def _renamed(values: dict[str, Json]) -> dict[str, Json]:
    """A release may have both names, and then an old one that is set wins over a new one that is not."""
    for old, new in _RENAMED.items():
        if values.get(old) and (not values.get(new) or old == "norm_epsilon"):
            values[new] = values[old]
    return values


def _target(value: Json) -> Json:
    return value["_target_"] if type(value) is dict and "_target_" in value else value
