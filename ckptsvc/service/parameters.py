"""Types for path and query parameters. Those of the export options are built from their declarations."""

from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_type_hints
from urllib.parse import unquote

from fastapi import Depends, Path, Query
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, create_model

from ..options import OPTIONS, QUERY_OPTIONS, ExportOptions, Option

_TYPES = get_type_hints(ExportOptions)


def sentence(declared: Option) -> str:
    return f"{declared.help[0].upper()}{declared.help[1:]}."


def _query_parameter(name: str) -> Parameter:
    declared = OPTIONS[name]
    kind = Literal[declared.choices] if declared.choices else list[str] if declared.is_list else _TYPES[name]
    annotation = Annotated[kind, Query(description=sentence(declared))]  # type: ignore[valid-type]
    default = [] if declared.is_list else declared.default
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _from_query(**values: Any) -> ExportOptions:
    return ExportOptions(**values)


# FastAPI finds a dependency's query parameters in its signature.
_from_query.__signature__ = Signature(list(map(_query_parameter, QUERY_OPTIONS)))  # type: ignore[attr-defined]

ExportQuery = Annotated[ExportOptions, Depends(_from_query)]
# Routes match on the raw path, so that an encoded slash stays inside its segment. Each segment is decoded here, once.
Segment = Annotated[str, Path(), AfterValidator(lambda raw: unquote(raw))]
Key = Annotated[str | None, Query(description=sentence(OPTIONS["key"]))]


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid")  # a misspelt option must not give an export without it


if TYPE_CHECKING:
    JobOptions = StrictModel
else:
    JobOptions = create_model(
        "JobOptions",
        __base__=StrictModel,
        __doc__="The options of `ckptsvc convert`. Paths are absolute, and lie under the served roots. `base` and "
        "`average_with` also take checkpoint ids.",
        **{name: (_TYPES[name], Field(OPTIONS[name].default, description=sentence(OPTIONS[name]))) for name in OPTIONS},
    )
