"""`ckptsvc convert --to hf` from Megatron and from verl, beside a plain copy and beside joining the shards in torch.

    python -m benchmarks.trainers [--checkpoints DIR] [--rounds N] [--only megatron|verl] [--tiny]

Both checkpoints are a 494M-parameter Llama on four ranks, with Adam's moments, and take 13 GB together. Megatron's is
in `torch_dist` with TP 2, PP 2 and the default `dp_reshardable` optimizer. verl's is FSDP2. verl's own merger needs
verl and Ray, so the baseline is `join_in_torch.py`. Exits with status 1 if a target is missed.
"""

import json
import subprocess
import sys
from pathlib import Path

from tests.support.deepspeed_writer import run_ranks

from . import measure

HERE = Path(__file__).parent
TINY = {"hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 48, "num_attention_heads": 4, "vocab_size": 64}
WRITE_MEGATRON = """
import json, pathlib, sys
from tests.support.megatron_writer import Run
Run(tp=2, pp=2, **json.loads(sys.argv[2])).write_torch_dist(pathlib.Path(sys.argv[1]))
"""


def megatron_checkpoint(run: Path, llama: dict) -> Path:
    heads, vocabulary = llama["num_attention_heads"], llama["vocab_size"]
    args = {
        "num_layers": llama["num_hidden_layers"],
        "hidden_size": llama["hidden_size"],
        "ffn_hidden_size": llama["intermediate_size"],
        "num_attention_heads": heads,
        "num_query_groups": heads,
        "kv_channels": llama["hidden_size"] // heads,
        "padded_vocab_size": vocabulary,
        "vocab_size": vocabulary,
    }
    if not (run / "iter_0000003" / "metadata.json").exists():
        print(f"Writing {run}", flush=True)
        subprocess.run([sys.executable, "-c", WRITE_MEGATRON, run, json.dumps(args)], cwd=measure.ROOT, check=True)
    return run / "iter_0000003"


def verl_checkpoint(run: Path, llama: dict) -> Path:
    step = run / "global_step_1" / "actor"
    if not (step / "huggingface" / "config.json").exists():
        print(f"Writing {run} with PyTorch", flush=True)
        run_ranks(HERE / "verl_workload.py", [step, json.dumps(llama)], world_size=4)
    return step


def beside_peers(name: str, step: Path, shards: list[Path], scratch: Path, rounds: int) -> bool:
    """All three write the weights in fp32."""
    dry_run = [*measure.CKPTSVC, "convert", step, scratch / "unwritten", "--to", "hf", "--dry-run", "--json"]
    size = json.loads(subprocess.run(dry_run, capture_output=True, cwd=measure.ROOT, check=True).stdout)["size"]
    size = min(size, len(shards) * min(shard.stat().st_size for shard in shards))
    ours, copy, theirs = "convert --to hf --no-fsync", "plain copy", "join in torch"
    commands = {
        copy: lambda out: [sys.executable, HERE / "plain_copy.py", out, str(size), *shards],
        ours: lambda out: [*measure.CKPTSVC, "convert", step, out, "--to", "hf", "--no-fsync"],
        theirs: lambda out: [sys.executable, HERE / "join_in_torch.py", name, step, out],
    }
    results = measure.compare(commands, scratch, rounds)
    measure.print_figures(name, results)
    verdicts = [
        measure.judge("times a plain copy", results[ours].seconds / results[copy].seconds, at_most=1.5),
        measure.judge("times as fast as torch", results[theirs].seconds / results[ours].seconds, at_least=5),
        measure.judge("peak MB", results[ours].peak_mb, at_most=150),
    ]
    return all(verdicts)


def main() -> None:
    parser = measure.parser(__doc__)
    parser.add_argument("--only", choices=("megatron", "verl"), help="run just this half")
    parser.add_argument("--tiny", action="store_true", help="use a tiny model, to test this script")
    given = parser.parse_args()
    llama, suffix = (TINY, "-tiny") if given.tiny else (measure.LLAMA_494M, "")
    folder, met = given.checkpoints.absolute(), True
    for name, write, shards in (("megatron", megatron_checkpoint, "*.distcp"), ("verl", verl_checkpoint, "model_*.pt")):
        if given.only in (None, name):
            step = write(folder / f"{name}{suffix}", llama)
            met &= beside_peers(name, step, sorted(step.glob(shards)), folder, given.rounds)
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
