"""Imported once by the server that the ranks are forked from, so that no rank pays for these imports."""

import gc

import peft  # noqa: F401
import torch._dynamo  # noqa: F401
from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401

import tests.runtime.ranks
import tests.runtime.reference  # noqa: F401

gc.freeze()  # or each rank's first collection would touch, and so copy, every object
