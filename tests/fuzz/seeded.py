"""Runs each target on seeded random inputs, and prints the outcomes as JSON. A hang or a large allocation ends it."""

import json
import random
import resource
import sys
import traceback

from .targets import TARGETS

MEMORY, CPU_SECONDS = 1 << 30, 120
RUNS = dict.fromkeys(TARGETS, 300) | {"deepspeed": 40, "layouts": 15, "dcp": 30, "native": 50, "export": 150}
RUNS |= {"megatron": 30, "verl": 30, "torch": 40, "dcp-encodings": 30}


def run(name):
    print(name, file=sys.stderr, flush=True)
    rng = random.Random(name)
    outcome = {"accepted": 0, "faults": []}
    for _ in range(RUNS[name]):
        data = TARGETS[name].sample(rng)
        try:
            outcome["accepted"] += TARGETS[name](data)
        except Exception:
            outcome["faults"].append(f"{data[:128].hex()}\n{traceback.format_exc()}")
    return outcome


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    print(json.dumps({name: run(name) for name in TARGETS}))
