"""The same jobs with the runtime in DeepSpeed's place. As a script it takes a folder and named jobs as JSON."""

import json
import sys
from pathlib import Path

import runtime

runtime.replace_deepspeed()

from tests.runtime.integrations.jobs import run  # noqa: E402

if __name__ == "__main__":
    runtime.init_distributed()
    for name, options in json.loads(sys.argv[2]).items():
        run(Path(sys.argv[1], name), options)
