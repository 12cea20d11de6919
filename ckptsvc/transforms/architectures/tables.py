"""What each transformers class holds and how it is saved, read from transformers.jsonl.

`make architectures` writes that file by observing transformers on tiny models (tools/architectures). It has one line
for each model type. "Live" names are those of `model.state_dict()`, and "saved" names those that `save_pretrained`
writes.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

from ..base import Config, setting
from . import TABLES, table_of
from .conversions import Conversion
from .names import Rename, Renames, joined, template_of

# The flags of a tensor.
BUFFER = "b"
NOT_SAVED = "n"
TIED = "t"  # left out of a saved model if it is the same tensor as another
FP32_UNDER = {"fp16": "h", "bf16": "f"}  # stays fp32 when the model is loaded in that dtype
# In the config.json of these, `tie_word_embeddings` unties only the head, as in T5 v1.1.
_ALWAYS_SHARE_INPUT_EMBEDDINGS = ("longt5", "mt5", "pop2piano", "t5", "udop", "umt5")
# These are tied if `text_config` says so, even where the top level says the opposite.
_TIED_BY_TEXT_CONFIG = (
    *("fast_vlm", "glm4v", "glm4v_moe", "glm_ocr", "hunyuan_vl", "llava", "llava_next_video", "llava_onevision"),
    *("minimax_m3_vl", "paddleocr_vl", "qwen2_5_vl", "qwen2_vl", "shieldgemma2", "vibevoice", "video_llama_3"),
)


@dataclass(frozen=True)
class Node:
    """A module, or with `flags` a tensor. Children are in the order of registration, and `#` stands for any number."""

    children: Mapping[str, Node] = field(default_factory=dict)
    flags: str | None = None
    # 0 if its parent always has it. Siblings with the same group come together, and groups n and -n are alternatives.
    group: int = 0
    is_unknown: bool = False  # a sub-model of a type that has no table; it may hold any name

    def find(self, name: str) -> Node | None:
        """The tensor of this name."""
        node: Node | None = self
        for part in template_of(name).split("."):
            if node is None or node.is_unknown:
                break
            node = node.children.get(part)
        return node if node is not None and (node.flags is not None or node.is_unknown) else None

    def with_subtree(self, path: str, subtree: Node) -> Node:
        if not path:
            return replace(subtree, group=self.group)
        part, _, rest = path.partition(".")
        return replace(self, children={**self.children, part: self.children[part].with_subtree(rest, subtree)})

    def has_part(self, part: str) -> bool:
        return part in self.children or any(child.has_part(part) for child in self.children.values())


class Tie(NamedTuple):
    alias: str
    kept: str
    setting: str | None  # the config's switch, or None if they are always tied
    default: bool

    def holds_for(self, config: Config) -> bool:
        if self.setting is None:
            return True
        # transformers 4 kept the switch of a multimodal model in its text config.
        top, text = setting(config, self.setting), setting(config, f"text_config.{self.setting}")
        if text and config.get("model_type") in _TIED_BY_TEXT_CONFIG:
            return True
        if top is not None:
            return bool(top)
        return bool(text or self.default)


class Size(NamedTuple):
    setting: str
    tensor: str
    dim: int


class SubModel(NamedTuple):
    setting: str  # the path of its config
    prefix: str
    model_type: str  # in the default config, which the table describes


@dataclass(frozen=True)
class Architecture:
    """One model class. Tensors are named by templates of their live names, and settings by dotted paths."""

    name: str
    tensors: Node
    base_prefix: str = ""
    renames: Renames = field(default_factory=Renames)
    conversions: tuple[Conversion, ...] = ()
    ties: tuple[Tie, ...] = ()
    lengths: Mapping[str, str] = field(default_factory=dict)  # for a list of modules, the setting that is its length
    sizes: tuple[Size, ...] = ()
    ignored: tuple[str, ...] = ()  # patterns of names that from_pretrained skips
    sub_models: tuple[SubModel, ...] = ()
    generates: bool = False
    is_ordered: bool = True  # whether `tensors` has the order of registration for every config
    unexplained: tuple[str, ...] = ()  # tensors for which no rule gives what save_pretrained writes
    unobserved: tuple[str, ...] = ()  # names of modules that only configs other than the observed ones have

    def with_sub_model(self, sub: SubModel, inner: Architecture | None) -> Architecture:
        """With another model in the place of `sub`, such as Qwen2 for Llava's Llama. None if it has no table."""

        def is_outside(template: str) -> bool:
            return not f"{template}.".startswith(f"{sub.prefix}.")

        def live(template: str) -> str:
            return joined(sub.prefix, template)

        def saved(template: str) -> str:
            return self.renames(live(template))

        def inside(path: str) -> str:
            return f"{sub.setting}.{path}"

        inner = inner or Architecture("", Node(is_unknown=True), is_ordered=False)
        renames = (Rename(live(rule.old), saved(rule.new), rule.offset) for rule in inner.renames.rules)
        return replace(
            self,
            tensors=self.tensors.with_subtree(sub.prefix, inner.tensors),
            renames=Renames([*self.renames.rules, *renames]),
            conversions=(
                *(conversion for conversion in self.conversions if is_outside(conversion.live[0])),
                *(conversion.moved(live, saved, inside) for conversion in inner.conversions),
            ),
            ties=(
                *(tie for tie in self.ties if is_outside(tie.alias) or is_outside(tie.kept)),
                *(Tie(live(t.alias), live(t.kept), t.setting and inside(t.setting), t.default) for t in inner.ties),
            ),
            lengths={name: path for name, path in self.lengths.items() if is_outside(name)}
            | {live(name): inside(path) for name, path in inner.lengths.items()},
            sizes=(
                *(size for size in self.sizes if is_outside(size.tensor)),
                *(Size(inside(size.setting), live(size.tensor), size.dim) for size in inner.sizes),
            ),
            ignored=self.ignored + inner.ignored,
            is_ordered=self.is_ordered and inner.is_ordered,
            unobserved=self.unobserved + inner.unobserved,
            unexplained=self.unexplained + inner.unexplained,
        )


def architectures_of(model_type: object) -> tuple[Architecture, ...]:
    """The classes of a model type, the most common first. Empty if the type is not known."""
    return _load(model_type) if isinstance(model_type, str) else ()


def architectures_with(parts: Collection[str]) -> Iterator[Architecture]:
    """The classes of every model type whose table mentions all these parts of names."""
    wanted = [f'"{part}'.encode(errors="replace") for part in parts]
    with open(TABLES, "rb") as lines:
        for line in lines:
            if line.startswith(b'{"model_type":') and all(part in line for part in wanted):
                yield from parse(json.loads(line))


@lru_cache(maxsize=32)
def _load(model_type: str) -> tuple[Architecture, ...]:
    return parse(json.loads(line)) if (line := table_of(model_type)) else ()


def parse(table: Mapping[str, Any]) -> tuple[Architecture, ...]:
    """A value that several classes have in common stands once under "shared", and elsewhere as its index."""

    def resolved(value: Any) -> Any:
        return table["shared"][value] if type(value) is int else value

    @cache
    def shared_node(index: int, group: int) -> Node:
        return node(table["shared"][index], group)

    def node(value: Any, group: int = 0) -> Node:
        if type(value) is int:
            return shared_node(value, group)
        if isinstance(value, str):
            return Node(flags=value, group=group)
        keys = ((*key.partition("?")[::2], child) for key, child in value.items())
        return Node({part: node(child, int(number or 0)) for part, number, child in keys}, group=group)

    def tie(alias: str, kept: str, switch: str | None, default: bool) -> Tie:
        is_fixed = table["model_type"] in _ALWAYS_SHARE_INPUT_EMBEDDINGS and alias != "lm_head.weight"
        return Tie(alias, kept, None if is_fixed else switch, default)

    def architecture(name: str, entry: Mapping[str, Any]) -> Architecture:
        def listed(key: str) -> Any:
            return resolved(entry.get(key, ()))

        return Architecture(
            name,
            node(entry["tensors"]),
            entry.get("base_prefix", ""),
            Renames([Rename(*rule) for rule in listed("renames")]),
            tuple(Conversion(*map(tuple, conversion)) for conversion in listed("conversions")),
            tuple(tie(*values) for values in listed("ties")),
            dict(listed("lengths")),
            tuple(Size(*size) for size in listed("sizes")),
            tuple(listed("ignored")),
            tuple(SubModel(*sub) for sub in listed("sub_models")),
            entry.get("generates", False),
            entry.get("is_ordered", True),
            tuple(listed("unexplained")),
            tuple(table.get("unobserved", ())),
        )

    return tuple(architecture(name, entry) for name, entry in table["classes"].items())
