"""A catalog's optimizer as the `param_groups` of a torch optimizer, for the formats that write one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..catalog import Catalog, Json, Parameter
from ..errors import ExportRefused
from ..wording import option, some
from .torchfile import Name
from .torchfile.fields import lookup


def trained_by_group(catalog: Catalog) -> list[list[Parameter]]:
    """In the order in which the source's optimizer held them, or else in the model's order."""
    members: list[list[Parameter]] = [[] for _ in catalog.groups]
    for parameter in catalog.stored:
        if parameter.group is not None:
            members[parameter.group].append(parameter)
    for group, parameters in zip(catalog.groups, members, strict=True):
        places = {name: place for place, name in enumerate(group.order)}
        parameters.sort(key=lambda parameter: places.get(parameter.name, len(places)))
    return members


def hyperparameters(
    path: str, saved: Mapping[str, Json], config: Mapping[str, Json], warnings: list[str]
) -> dict[str, Any]:
    """A group's settings, ready to pickle. If the checkpoint at `path` has none, they come from a DeepSpeed config."""
    if "lr" not in saved:
        params = lookup(config, "optimizer", "params")
        needed = ("lr", "betas", "eps", "weight_decay")
        if type(params) is not dict or any(params.get(key, "auto") == "auto" for key in needed):
            raise ExportRefused(
                f"{path} holds no hyperparameters, as with elastic_checkpoint, and the resuming run needs them. "
                f"Give a config whose optimizer.params has {some(needed)}, as {option('ds_config')}.",
                "optimizer_unavailable",
                option="ds_config",
            )
        warnings.append("The checkpoint holds no hyperparameters, so every group gets those of the config.")
        saved = {key: value for key, value in params.items() if key not in ("torch_adam", "adam_w_mode")} | dict(saved)
    return {key: _from_json(value) for key, value in saved.items()}


def _from_json(value: Json) -> Any:
    """Undo the catalog's conversion of a value to JSON."""
    if type(value) is list:
        return tuple(value)
    if type(value) is str and value.startswith("torch.") and value[6:].isidentifier():
        return Name("torch", value[6:])
    return float(value) if value in ("inf", "-inf", "nan") else value
