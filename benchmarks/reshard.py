"""`ckptsvc reshard`, to DCP and to DeepSpeed, beside `convert --optimizer`, which moves the same tensors.

    python -m benchmarks.reshard [--checkpoints DIR] [--rounds N] [--tiny]

The source is the 494M-parameter Llama in stage 3 on four ranks. Exits with status 1 if a target is missed.
"""

import sys

from tests.support.cases import Case

from . import measure

BASELINE, TO_DCP = "convert --optimizer", "reshard --to dcp"
COMMANDS = (BASELINE, TO_DCP, "reshard --to dcp --world-size 8", "reshard --world-size 8")


def main() -> None:
    parser = measure.parser(__doc__)
    parser.add_argument("--tiny", action="store_true", help="use a tiny model, to test this script")
    given = parser.parse_args()
    (folder := given.checkpoints.absolute()).mkdir(parents=True, exist_ok=True)
    run = Case.named("z3-llama").run if given.tiny else measure.checkpoint(folder, 3)

    def command(line: str):
        name, *options = line.split()
        return lambda out: [*measure.CKPTSVC, name, run, out, "--no-fsync", *options]

    results = measure.compare({line: command(line) for line in COMMANDS}, folder, given.rounds)
    measure.print_figures("with --no-fsync", results)
    verdicts = [
        measure.judge(f"times {BASELINE}", results[TO_DCP].seconds / results[BASELINE].seconds, at_most=1.3),
        measure.judge("peak MB", results[TO_DCP].peak_mb, at_most=150),
    ]
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
