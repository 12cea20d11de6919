"""The jobs under real DeepSpeed. A process imports this once, and the ranks of each job are forked from it."""

import deepspeed

from tests.runtime.integrations.jobs import run  # noqa: F401

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled first
