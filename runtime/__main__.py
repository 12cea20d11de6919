"""Runs an unchanged Python script with the runtime in place of DeepSpeed.

usage: torchrun [OPTIONS] -m runtime SCRIPT [ARGUMENTS]
       python -m runtime SCRIPT [ARGUMENTS]
       python -m runtime -m MODULE [ARGUMENTS]
"""

import os
import runpy
import sys

from .integrations import replace_deepspeed


def main(words: list[str]) -> None:
    if words[:1] in (["-h"], ["--help"]):
        print(__doc__)
        return
    if words[:1] == ["-m"] and len(words) > 1:
        replace_deepspeed()
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        return
    if not words or words[0].startswith("-"):
        sys.exit(__doc__)
    if not os.path.isfile(words[0]):
        sys.exit(f"error: there is no script {words[0]}. To run a module, write `-m runtime -m MODULE`.")
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(words[0]))  # as `python SCRIPT` has it
    replace_deepspeed()
    sys.argv = words
    runpy.run_path(os.path.abspath(words[0]), run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
