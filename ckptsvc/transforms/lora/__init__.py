"""Completing a checkpoint from its base model, and merging LoRA into it as PEFT's `merge_and_unload` does.

`names` tells a PEFT model's parts apart, `base_model` adds the weights that it lacks, `updates` turns each adapted
layer into a computed tensor, `heads` handles the output layer, and `merge` puts the model together.
"""

from __future__ import annotations

from ..base import Context


def fill_and_merge(context: Context) -> Context:
    options = context.options
    if not options.merge_lora and (context.base is None or options.adapter):
        return context
    from . import merge

    return merge.merged(context) if options.merge_lora else merge.filled(context)
