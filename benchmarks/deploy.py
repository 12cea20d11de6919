"""`--to hf` and `average` beside plain conversions, and `--merge-lora` beside PEFT, on a Llama and on a MoE model.

    python -m benchmarks.deploy [--checkpoints DIR] [--rounds N] [--tiny]

Exits with status 1 if a target is missed.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import ckptsvc
from tests.support.deepspeed_writer import launch

from . import measure

EXPERTS_502M = {
    "model_type": "qwen3_moe",
    "hidden_size": 1024,
    "num_hidden_layers": 8,
    "num_experts": 32,
    "moe_intermediate_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
}
TINY = {"hidden_size": 192, "num_hidden_layers": 2, "intermediate_size": 32, "moe_intermediate_size": 32}
FEW_STEPS, MANY_STEPS = 2, 8
MAKE_ADAPTER = """
import sys, peft, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
stacks = [name.rpartition(".mlp.")[2] for name, value in model.named_parameters() if value.ndim == 3]
layers = ["q_proj", "k_proj", "v_proj", "o_proj", *([] if stacks else ["gate_proj", "up_proj", "down_proj"])]
config = peft.LoraConfig(r=16, target_modules=layers, target_parameters=sorted(set(stacks)), init_lora_weights=False)
peft.get_peft_model(model, config).save_pretrained(sys.argv[2])
"""
PEFT_MERGE = """
import sys, peft, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
peft.PeftModel.from_pretrained(model, sys.argv[2]).merge_and_unload().save_pretrained(sys.argv[3])
"""


def trained(folder: Path, name: str, config: dict) -> Path:
    run = folder / name / "checkpoint"
    if not (run / "config.json").exists():
        print(f"Writing {run} with DeepSpeed", flush=True)
        launch(folder, {name: {"stage": 3, "dtype": "bf16", "steps": 1, "groups": 1, "llama": config}}, world_size=4)
    return run


def command(*words: str | Path):
    name, *sources = words
    return lambda out: [*measure.CKPTSVC, name, sources[0], out, "--no-fsync", *sources[1:]]


def saved_names_and_averages(run: Path, scratch: Path, rounds: int) -> bool:
    """The steps are hard links to one, so that they fit in the page cache, as the step of a plain conversion does."""
    steps = scratch / "steps"
    for number in range(1, MANY_STEPS + 1):
        shutil.copytree(run / "global_step1", steps / f"global_step{number}", copy_function=os.link)
    averages = {
        f"average --last {count} --weights {weights}": (count, weights)
        for count, weights in ((FEW_STEPS, "uniform"), (MANY_STEPS, "uniform"), (MANY_STEPS, "linear"))
    }
    commands = {"convert": command("convert", run), "convert --to hf": command("convert", run, "--to", "hf")}
    commands |= {name: command("average", steps, *name.split()[1:]) for name in averages}
    results = measure.compare(commands, scratch, rounds)
    measure.print_figures(run.parent.name, results)
    plain, (few, many, _) = results["convert"].seconds, (results[name].peak_mb for name in averages)
    verdicts = [
        measure.judge("--to hf over a plain convert", results["convert --to hf"].seconds / plain, at_most=1.2),
        *(
            measure.judge(f"{name} over {count} conversions", results[name].seconds / plain / count, at_most=1.2)
            for name, (count, _) in averages.items()
        ),
        measure.judge(f"peak memory for {MANY_STEPS} steps over {FEW_STEPS}", many / few, at_most=1.2),
        measure.judge("peak MB", max(figures.peak_mb for figures in results.values()), at_most=200),
    ]
    return all(verdicts)


def merging(run: Path, scratch: Path, rounds: int) -> bool:
    """Rank 16 on every matrix of every layer. Both sides read and write a bf16 model in saved names, without fsync."""
    base, adapter = scratch / "base", scratch / "adapter"
    ckptsvc.convert(run, base, to="hf", dtype="bf16")
    measure.run_once([sys.executable, "-c", MAKE_ADAPTER, base, adapter])
    results = measure.compare(
        {
            "PEFT": lambda out: [sys.executable, "-c", PEFT_MERGE, base, adapter, out],
            "ckptsvc": command("convert", adapter, "--merge-lora", "--base", base, "--to", "hf", "--dtype", "bf16"),
        },
        scratch,
        rounds,
    )
    measure.print_figures(f"{run.parent.name}, merging LoRA", results)
    verdicts = [
        measure.judge("times as fast as PEFT", results["PEFT"].seconds / results["ckptsvc"].seconds, at_least=5),
        measure.judge("peak MB", results["ckptsvc"].peak_mb, at_most=200),
    ]
    return all(verdicts)


def main() -> None:
    parser = measure.parser(__doc__, rounds=2)
    parser.add_argument("--tiny", action="store_true", help="only check that the benchmark runs")
    given = parser.parse_args()
    given.checkpoints.mkdir(parents=True, exist_ok=True)
    if given.tiny:
        models = {"tiny": measure.LLAMA_494M, "tiny-experts": EXPERTS_502M}
        runs = [trained(given.checkpoints, name, config | TINY) for name, config in models.items()]
    else:
        runs = [measure.checkpoint(given.checkpoints, 3), trained(given.checkpoints, "experts", EXPERTS_502M)]
    met = True
    for run in runs:
        with tempfile.TemporaryDirectory(dir=given.checkpoints) as scratch:
            met &= saved_names_and_averages(run, Path(scratch), given.rounds)
            met &= merging(run, Path(scratch), given.rounds)
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
