"""examples/finetune.py, on a tiny local model in place of one from the Hub."""

import contextlib
import io
import runpy

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.runtime.ranks import ROOT, Logged
from tests.runtime.reference import seeded

WORDS = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k"]


def gather_replicas(folder):
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    sizes = {"vocab_size": len(WORDS), "n_embd": 176, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    model = seeded(GPT2LMHeadModel, GPT2Config(n_positions=64, **sizes))  # so wide that its MLP is partitioned
    mask = {"transformer.h.0.attn.bias": torch.ones(1, 1, 64, 64)}  # as in the published files
    model.save_pretrained(folder, state_dict=model.state_dict() | mask)
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def finetune(folder, steps):
    example = runpy.run_path(str(ROOT / "examples" / "finetune.py"))
    with contextlib.redirect_stdout(io.StringIO()) as printed, Logged() as log:
        example["finetune"](str(folder / "base"), folder / "text", folder / "run", steps)
    assert "left out" not in log.text
    return printed.getvalue().splitlines()


def test_the_export_gives_the_live_logits_and_the_run_resumes_on_one_rank(ranks, tmp_path):
    ranks(1).run(gather_replicas, tmp_path / "base")
    (tmp_path / "text").write_text(" ".join(WORDS * 30))
    lines = ranks(2).run(finetune, tmp_path, 2)[0] + ranks(1).run(finetune, tmp_path, 4)[0]
    steps = [line.split() for line in lines if line.startswith("step")]
    assert [words[1] for words in steps] == ["1", "2", "3", "4"]
    assert float(steps[-1][-1]) < float(steps[0][-1])
    assert sum("by at most 0 in its logits" in line for line in lines) == 2
    name = "transformer.h.0.mlp.c_fc.weight"
    base, tuned = (load_file(tmp_path / folder / "model.safetensors")[name] for folder in ("base", "run-bf16"))
    assert tuned.dtype == torch.bfloat16
    assert not torch.equal(tuned, base.bfloat16())
    torch.testing.assert_close(tuned.float(), base, rtol=0, atol=1e-3)
    assert (tmp_path / "run-bf16" / "tokenizer.json").exists()
