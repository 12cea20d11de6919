"""What an export or a resumable checkpoint would hold, before anything is sent or written."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

from ..catalog.wrappers import FROZEN_WEIGHTS_EXCLUDED
from ..export.inputs import Inputs
from ..export.plan import Plan
from ..export.report import conversion_notes, input_notes, loss_warnings
from ..formats import Source
from ..options import ExportOptions
from ..reshard_options import ReshardOptions
from ..resharding import plan_resharded
from ..storage import Store
from ..transforms import Configs
from ..transforms.base import Config, is_diffusers
from ..transforms.select import missing_warning
from ..wording import inert
from .hub_revisions import Revision
from .schemas import ExportPreview, FileItem, LoaderClass, ReshardPreview

_CLASS_OF_TASK = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


@dataclass(frozen=True)
class ExportSummary:
    """What a preview needs of a plan. Unlike the plan, it is small enough to cache."""

    files: dict[str, int]
    lacks_weights: bool
    warnings: list[str]
    notes: list[str]
    loader: LoaderClass | None

    @classmethod
    def of(cls, plan: Plan, inputs: Inputs, configs: Configs) -> ExportSummary:
        missing, warnings = plan.catalog.missing, dict.fromkeys([*plan.warnings, *loss_warnings(plan, Counter())])
        warnings.pop(missing_warning(missing), None)  # `lacks_weights` says it, and `Aims` has the better count
        if not inputs.options.adapter:
            loader = _loader(plan.catalog.config or configs.model)
        elif name := _CLASS_OF_TASK.get(str((configs.adapter or {}).get("task_type"))):
            loader = LoaderClass(library="transformers", name=name)
        else:
            loader = _loader(configs.base_model)
        lacks_weights = bool(missing) or FROZEN_WEIGHTS_EXCLUDED in warnings
        files = dict(sorted((file.name, file.size) for file in plan.files))
        lacks_config = not inputs.options.adapter and configs.model is None and not plan.catalog.config
        notes = [*input_notes(inputs), *conversion_notes(plan, inputs.options, lacks_config)]
        return cls(files, lacks_weights, list(warnings), notes, loader)


def preview_export(summary: ExportSummary, options: ExportOptions, folder: str) -> ExportPreview:
    """`options` are as they were asked for, with a base as its id."""
    revision = Revision.of(options)
    return ExportPreview(
        folder=folder,
        files=[FileItem(name=inert(name), size=size) for name, size in summary.files.items()],
        size=sum(summary.files.values()),
        lacks_weights=summary.lacks_weights,
        warnings=list(map(inert, summary.warnings)),
        notes=list(map(inert, summary.notes)),
        loader=summary.loader,
        revision=revision.branch if revision else None,
    )


def preview_reshard(store: Store, source: Source, options: ReshardOptions) -> ReshardPreview:
    with store.reader() as reader:
        plan = plan_resharded(store, reader, source, options)
    return ReshardPreview(
        file_count=len(plan.files.names),
        size=plan.files.size,
        settings=plan.settings,
        warnings=list(map(inert, plan.warnings)),
        notes=list(map(inert, plan.notes)),
    )


def _loader(config: Config | None) -> LoaderClass | None:
    """None unless the config names a class of the library itself. A user runs this name as code."""
    if config is None or "auto_map" in config:
        return None
    names = [config.get("_class_name")] if is_diffusers(config) else config.get("architectures")
    if not (isinstance(names, list) and names and re.fullmatch(r"[A-Z][A-Za-z0-9_]*", str(names[0]))):
        return None
    return LoaderClass(library="diffusers" if is_diffusers(config) else "transformers", name=str(names[0]))
