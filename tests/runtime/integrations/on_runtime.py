"""The same jobs with the runtime in DeepSpeed's place."""

import runtime

runtime.replace_deepspeed()

from tests.runtime.integrations.jobs import run  # noqa: E402, F401
