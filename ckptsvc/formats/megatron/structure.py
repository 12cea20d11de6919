"""What the name of a Megatron parameter says: how tensor parallelism splits it, and where it comes in the model."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ...catalog import WEIGHT, Parameter, Tensor, views
from .settings import Settings

EMBEDDING, OUTPUT_LAYER = "embedding.word_embeddings.weight", "output_layer.weight"
LAYER = re.compile(r"(?P<block>(.*\.)?decoder\.layers\.)(?P<number>[0-9]{1,6})\.(?P<own>.+)")
EXPERT = re.compile(r"(?P<before>.*\.experts\.local_experts\.)(?P<number>[0-9]{1,6})\.(?P<own>.+)")
_SPLIT_BY_ROWS = re.compile(
    r"(word_embeddings|output_layer|linear_(qkv|fc1|q|kv|q_proj|q_up_proj|kv_up_proj)|eh_proj)\.(weight|bias)$"
)
_SPLIT_BY_COLUMNS = re.compile(r"linear_(proj|fc2)\.weight$")
_BEFORE_THE_LAYERS = (EMBEDDING, "embedding.position_embeddings.weight")
_AFTER_THE_LAYERS = ("decoder.final_layernorm.weight", "decoder.final_layernorm.bias", OUTPUT_LAYER)
_LINEAR_PARTS = ("layer_norm_weight", "layer_norm_bias", "weight", "bias")
# The modules of a layer in the order of their registration. A layer has either separate norms or fused ones.
_LAYER_MODULES = (
    "input_layernorm",
    "self_attention.linear_proj",
    "self_attention.linear_qkv",
    "self_attention.q_layernorm",
    "self_attention.k_layernorm",
    "pre_mlp_layernorm",
    "mlp.router",
    "mlp.linear_fc1",
    "mlp.linear_fc2",
)
_IN_A_LAYER = {name: at for at, name in enumerate(f"{m}.{part}" for m in _LAYER_MODULES for part in _LINEAR_PARTS)}
_IN_AN_EXPERT = [f"{module}.{part}" for module in ("linear_fc1", "linear_fc2") for part in ("weight", "bias")]


def is_expert(name: str) -> bool:
    return EXPERT.fullmatch(name) is not None


def tp_degree(name: str, settings: Settings) -> int:
    return settings.expert_tp if is_expert(name) else settings.tp


def split_dim(name: str) -> int | None:
    """None for a parameter that every tensor-parallel rank holds in full."""
    return 0 if _SPLIT_BY_ROWS.search(name) else 1 if _SPLIT_BY_COLUMNS.search(name) else None


def _parts(name: str, settings: Settings) -> int:
    """A gated MLP's first layer is the gate and the up projection, and each rank has its own rows of both."""
    return 2 if settings.is_gated and "linear_fc1." in name else 1


def local_shard(name: str, full: Tensor, rank: int, settings: Settings) -> Tensor:
    """What a tensor-parallel rank holds. Raises ValueError if the tensor does not divide."""
    dim, degree, parts = split_dim(name), tp_degree(name, settings), _parts(name, settings)
    if dim is None or degree == 1:
        return full
    size = full.shape[dim] // (degree * parts) if dim < len(full.shape) else 0
    return views.concatenate(views.split(full, [size] * (degree * parts), dim)[rank::degree], dim)


def join_shards(name: str, shards: Sequence[Parameter], settings: Settings) -> Parameter:
    """The full parameter from those of the tensor-parallel ranks. Raises ValueError if they do not fit together."""
    first, dim, parts = shards[0], split_dim(name), _parts(name, settings)
    if len(shards) == 1:
        return first
    if len({(*shard.tensors, shard.group, shard.working_copy is None) for shard in shards}) > 1:
        raise ValueError("the ranks have different optimizer states for it")
    if dim is None:
        return replace(first, replicas={state: tuple(s.tensors[state] for s in shards[1:]) for state in first.tensors})

    def join(pieces: Sequence[Tensor | None]) -> Tensor:
        halves = [views.split(t, [t.shape[dim] // parts] * parts, dim) for t in pieces if t and dim < len(t.shape)]
        if len(halves) < len(pieces) or len({piece.shape for piece in pieces if piece}) > 1:
            raise ValueError("its pieces differ in shape")
        return views.concatenate([split[part] for part in range(parts) for split in halves], dim)

    tensors = {state: join([shard.tensors[state] for shard in shards]) for state in first.tensors}
    copy = first.working_copy and join([shard.working_copy for shard in shards])
    return replace(first, weight=tensors.pop(WEIGHT), states=tensors, working_copy=copy)


def in_registration_order(names: Iterable[str], settings: Settings) -> tuple[list[str], bool]:
    """The order of `model.parameters()`, and whether the place of every name in it is known."""
    grouped = bool(settings.values.get("moe_grouped_gemm"))
    places = {name: _place(name, grouped) for name in names}
    last = (3,)
    ordered = sorted(places, key=lambda name: places[name] or _place_in_layer(name) or last)
    return ordered, all(place or name.endswith(".expert_bias") for name, place in places.items())


def _place(name: str, grouped: bool) -> tuple[int, ...] | None:
    if name in _BEFORE_THE_LAYERS:
        return 0, _BEFORE_THE_LAYERS.index(name)
    if name in _AFTER_THE_LAYERS:
        return 2, _AFTER_THE_LAYERS.index(name)
    if not (layer := LAYER.fullmatch(name)):
        return None
    if layer["own"] in _IN_A_LAYER:
        return 1, int(layer["number"]), _IN_A_LAYER[layer["own"]]
    if (expert := EXPERT.fullmatch(name)) and expert["own"] in _IN_AN_EXPERT:
        number, own = int(expert["number"]), _IN_AN_EXPERT.index(expert["own"])
        # With grouped GEMM, a layer has the first linear layer of all experts, and then the second of all.
        return 1, int(layer["number"]), len(_IN_A_LAYER), *((own // 2, number, own) if grouped else (number, own))
    return None


def _place_in_layer(name: str) -> tuple[int, ...] | None:
    layer = LAYER.fullmatch(name)
    return (1, int(layer["number"]), len(_IN_A_LAYER) + 1) if layer else None
