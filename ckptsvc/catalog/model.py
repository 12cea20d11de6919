"""What a checkpoint holds, by parameter name."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from .. import limits
from ..errors import ExportRefused, NotFound
from ..storage import File, damaged
from ..wording import how_to_list_names, some
from .checksums import Checksums
from .dtypes import DType
from .layouts import Tensor

WEIGHT = "weight"

Json = Any
Kind = Literal["trainable", "frozen", "buffer", "unknown"]
_NO_REPLICAS: Mapping[str, tuple[Tensor, ...]] = {}  # shared, to save an empty dict for each parameter


class FixedDType(NamedTuple):
    """The dtype of a weight that an export does not cast like the others."""

    dtype: DType
    reason: str


@dataclass(slots=True)  # never changed, but a frozen one would be three times as slow to build
class Parameter:
    """One entry of the model's state dict, under its stored name."""

    name: str
    kind: Kind
    weight: Tensor
    states: Mapping[str, Tensor] = field(default_factory=dict)
    scalars: Mapping[str, Json] = field(default_factory=dict)  # optimizer state that is one value, such as `step`
    group: int | None = None
    working_copy: Tensor | None = None  # the weight in the training dtype, where that is stored beside a master
    # By state name, the copies on other tensor-parallel ranks or pipeline stages. They should equal this one.
    replicas: Mapping[str, tuple[Tensor, ...]] = field(default_factory=lambda: _NO_REPLICAS)
    trained_in_fp32: bool = False  # the model held it in fp32; set where only a stage 3 placeholder shows that
    fixed_dtype: FixedDType | None = None  # set by the cast transform

    @property
    def step(self) -> int | None:
        step = self.scalars.get("step")
        return step if isinstance(step, int) else None

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {WEIGHT: self.weight, **self.states}


@dataclass(frozen=True, slots=True)
class Group:
    hyperparameters: Mapping[str, Json]
    order: tuple[str, ...] = ()  # parameter names in the optimizer's order, if the checkpoint records it
    is_model_order: bool = False  # `order` is only the model's, which the optimizer's may differ from


@dataclass(frozen=True, slots=True)
class Training:
    """What the checkpoint says about the run that wrote it."""

    step: int | None = None
    stage: int | None = None
    world_size: int | None = None
    precision: str | None = None
    writer: str | None = None
    skipped_steps: int | None = None
    samples: int | None = None
    config: Mapping[str, Json] = field(default_factory=dict)  # in the keys of DeepSpeed's JSON
    model_parallel: Mapping[str, int] = field(default_factory=dict)  # the degrees above 1: tensor, pipeline, expert
    model_settings: Mapping[str, Json] = field(default_factory=dict)  # the trainer's own, such as Megatron's args
    # The size of each axis of the ranks' mesh, the slowest first, where a file's rank is its row-major place in it.
    mesh: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Catalog:
    format: str
    path: str
    files: tuple[File, ...]
    # Every name of the state dict, in its order. Tied names map to the same Parameter.
    parameters: Mapping[str, Parameter]
    groups: tuple[Group, ...] = ()
    training: Training = field(default_factory=Training)
    checksums: Mapping[File, Checksums] = field(default_factory=dict)
    # Names that the model has but whose values were never stored, each with the reason.
    missing: Mapping[str, str] = field(default_factory=dict)
    # Why the optimizer state that is stored cannot all be given by parameter name.
    optimizer_problem: str | None = None
    # If this model has no optimizer state although the checkpoint has some: why, and how to get it.
    no_optimizer_reason: str | None = None
    warnings: tuple[str, ...] = ()
    consulted: tuple[File, ...] = ()  # other files that were read to build it, such as tensor-parallel rules
    key: str | None = None  # which of the checkpoint's state dicts or models this is
    keys: tuple[str, ...] = ()  # all that it holds, where there are several
    adapter_config: Mapping[str, Json] | None = None  # PEFT's, if the trainer records it in a form of its own
    float_dtype: DType | None = None  # what float weights are written as; set by the cast transform
    # These two are set where a catalog is computed from several, as by an average.
    inputs_version: str = ""  # a hash of the inputs and of how they are combined
    metadata: Mapping[str, str] = field(default_factory=dict)  # for the headers of its export
    config: Mapping[str, Json] | None = None  # the config.json to write, if a transform has derived or changed it
    not_checked: str | None = None  # what opening left unread to save time, as a noun phrase; `verify` reads it

    def __post_init__(self) -> None:
        if len(self.parameters) > limits.TENSORS:
            raise limits.exceeded(self.path, "tensors", limits.TENSORS)
        names = [*self.parameters, *self.missing, *{state for p in self.stored for state in p.states}]
        if max(map(len, names), default=0) > limits.NAME_LENGTH:
            raise limits.exceeded(self.path, "characters in a name", limits.NAME_LENGTH)
        try:
            "".join(names).encode()
        except UnicodeEncodeError:
            raise damaged(self.path, "holds a tensor name that is not valid Unicode") from None

    @cached_property
    def stored(self) -> tuple[Parameter, ...]:
        """The parameters without their tied aliases."""
        return tuple(parameter for name, parameter in self.parameters.items() if name == parameter.name)

    @cached_property
    def version(self) -> str:
        """Changes whenever one of the files does."""
        identities = [(file.name, file.size, file.modified_ns, file.inode) for file in self.files + self.consulted]
        return hashlib.sha256((repr(identities) + self.inputs_version).encode()).hexdigest()

    def parameter(self, name: str) -> Parameter:
        if name in self.parameters:
            return self.parameters[name]
        if name in self.missing:
            raise NotFound(
                f"{name} was never stored in {self.path}: {self.missing[name]}. Take it from the model that the run "
                "started from.",
                "parameter_not_stored",
            )
        raise NotFound(f"{self.path} has no parameter named {name!r}. {self._suggest(name)}", "parameter_not_found")

    def tensor(self, name: str, state: str) -> Tensor:
        tensors = self.parameter(name).tensors
        if state not in tensors:
            self.require_optimizer_names()
            raise NotFound(f"{name} has no state {state!r}. Choose from: {some(tensors)}.", "state_not_found")
        return tensors[state]

    def output_dtype(self, parameter: Parameter) -> DType:
        """The dtype in which an export writes this weight."""
        if parameter.fixed_dtype is not None:
            return parameter.fixed_dtype.dtype
        return self.float_dtype if self.float_dtype and parameter.weight.dtype.is_float else parameter.weight.dtype

    def step_of(self, parameter: Parameter) -> int | None:
        """The optimizer's step count for this parameter, which bias correction needs, or else the run's step."""
        return self.training.step if parameter.step is None else parameter.step

    def hyperparameters(self, parameter: Parameter) -> dict[str, Json]:
        return {} if parameter.group is None else dict(self.groups[parameter.group].hyperparameters)

    def require_optimizer_names(self) -> None:
        if self.optimizer_problem:
            raise ExportRefused(
                f"The optimizer state of {self.path} cannot be given by parameter name: {self.optimizer_problem}. "
                "Ask for the weights alone.",
                "optimizer_unavailable",
            )

    def _suggest(self, name: str) -> str:
        import difflib

        close = [known for known in self.parameters if known.endswith(name) or name.endswith(known)]
        if not close and len(name) <= 200:
            close = difflib.get_close_matches(name, list(self.parameters)[:2000], n=3)
        return f"Did you mean {some(close, 3)}?" if close else how_to_list_names()
