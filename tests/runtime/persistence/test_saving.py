"""What a save writes, what it refuses, and what it prunes."""

import argparse
import json
import threading
import time
from collections import namedtuple

import numpy
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

import ckptsvc
import runtime
from ckptsvc.formats.native.shards import ShardPlan
from runtime.persistence.snapshot import Snapshot
from tests.runtime.persistence.common import assert_identical, engine_of, state_of
from tests.runtime.ranks import Logged
from tests.runtime.reference import EdgeCases, Stack, seeded, settings, start, train
from tests.support.cases import assert_same_tensors, load_export, tree


def steps_in(run):
    return sorted(path.name for path in run.iterdir() if path.is_dir())


def save_without_collectives(folder):
    engine = engine_of(3, "bf16")
    train(engine, 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(engine._sharded.shard_group), "all_gather", None)
        assert engine.save_checkpoint(folder) is True
    return runtime.utils.safe_get_local_optimizer_state(engine.module.twice.weight, "exp_avg").numpy()


def test_each_rank_writes_its_own_shards_as_plain_safetensors(ranks, tmp_path):
    rows = ranks(3).run(save_without_collectives, tmp_path)
    assert (tmp_path / "latest").read_text() == "global_step1"
    shards = sorted((tmp_path / "global_step1").glob("*.safetensors"))
    assert [load_file(shard)["exp_avg/twice.weight"].tolist() for shard in shards] == [row.tolist() for row in rows]
    assert len(list((tmp_path / "global_step1").iterdir())) == 4
    config = json.loads((tmp_path / "global_step1" / "zero-manifest.json").read_text())["training"]["config"]
    assert (config["train_batch_size"], config["gradient_clipping"], config["bf16"]["enabled"]) == (6, 1.0, True)


def client_states(folder):
    plain = {
        "rank": dist.get_rank(),
        "text": "é\udc80",
        "big": 2**80,
        "$tensor": [(), (1, [None, 1.5])],
        (1, 2): b"\0\xff",
    }
    plain |= {"inf": float("-inf"), "number": numpy.float32(0.1)}
    tensors = {"turned": torch.rand(3, 2).bfloat16().t(), "scalar": torch.tensor(True), "empty": torch.zeros(0, 2)}
    arrays = {"fortran": numpy.arange(6, dtype=">u2").reshape(2, 3).T, "scalar": numpy.array(2.5)}
    engine = start(seeded(Stack), settings(2))
    engine.save_checkpoint(folder, client_state={"plain": plain, "tensors": tensors, "arrays": arrays})
    _, found = engine.load_checkpoint(folder)
    assert repr(found["plain"]) == repr(plain)
    assert_identical(found["tensors"], tensors)
    assert {name: (type(a), a.tolist()) for name, a in found["arrays"].items()} == {
        n: (type(a), a.tolist()) for n, a in arrays.items()
    }


def test_client_state_comes_back_to_each_rank_as_it_was(ranks, tmp_path):
    ranks(2).run(client_states, tmp_path)


def refusals(folder):
    engine = start(seeded(Stack), settings(3))
    loop = []
    loop.append(loop)
    bad = [
        argparse.Namespace(),
        {1},
        numpy.array(["a"]),
        torch.eye(2).to_sparse(),
        namedtuple("Pair", "a b")(1, 2),
        loop,
    ]
    for value in bad:
        with pytest.raises(runtime.CheckpointError, match=r"on rank 1: client_state\['a'\]\[0\]"):
            engine.save_checkpoint(folder, client_state={"a": [value if dist.get_rank() else 0]}, async_save=True)
    for options in (
        {"tag": "../up"},
        {"tag": "latest"},
        {"tag": ""},
        {"tag": dist.get_rank()},
        {"keep_last": 0},
        {"keep_last": 1, "tag": "a/b"},
    ):
        with pytest.raises(runtime.CheckpointError, match=next(iter(options))):
            engine.save_checkpoint(folder, **options)
    train(engine, 1)  # which must not wait for a copy that was cancelled


def test_what_cannot_be_saved_raises_on_every_rank_before_a_byte_is_written(ranks, tmp_path):
    ranks(2).run(refusals, tmp_path / "run")
    assert tree(tmp_path) == {}


def same_tag(folder):
    engine = start(seeded(Stack), settings(3))
    for _ in range(2):
        train(engine, 1)
        engine.save_checkpoint(folder, "best")
    return {name: value.numpy() for name, value in state_of(engine, ()).items()}


def test_saving_again_under_a_tag_leaves_only_the_new_shards_and_the_users_files(ranks, tmp_path, copy_of, out):
    case = copy_of("z1-fp32")
    folder = case.step.rename(case.run / "best")
    before = tree(folder)
    ranks(3).run(same_tag, case.run)
    live = ranks(2).run(same_tag, case.run)[0]
    assert len(list(folder.glob("rank-*"))) == 2
    assert before.items() <= tree(folder).items()
    assert "DeepSpeed saved under the same tag" in ckptsvc.convert(case.run, out).warnings[0]
    assert_same_tensors(load_export(out), {name: torch.from_numpy(value) for name, value in live.items()})


def in_background(folder):
    engine = engine_of(2, "bf16")
    train(engine, 1)
    gate, write = threading.Event(), ShardPlan.write
    state = {"seen": torch.zeros(2), "list": [1]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ShardPlan, "write", lambda *arguments: gate.wait() and write(*arguments))
        at_save = state_of(engine)
        pending = engine.save_checkpoint(folder, client_state=state, async_save=True)
        train(engine, 2, first=1)
        state["seen"] += 1
        state["list"].append(2)
        assert not pending.done()
        assert not (folder / "latest").exists()
        dist.barrier()
        gate.set()
        pending.wait()
    _, found = engine.load_checkpoint(folder)
    assert_identical(state_of(engine), at_save)
    assert (found["seen"].tolist(), found["list"], engine.global_steps) == ([0, 0], [1], 1)


def test_training_goes_on_while_an_asynchronous_save_writes_the_earlier_state(ranks, tmp_path):
    ranks(2).run(in_background, tmp_path)


def changes_during_the_copy(folder, stage, precision, device):
    engine = engine_of(stage, precision, device, folder)
    train(engine, 1)
    weight, start_copy = engine.module.twice.weight, Snapshot.start_copy

    def edit():
        with runtime.zero.GatheredParameters([weight], modifier_rank=0), torch.no_grad():
            weight.add_(1)
        engine._sharded.sync_from_params()

    def slow_copy(*arguments):
        copy_the_rest = start_copy(*arguments)
        return lambda: time.sleep(0.1) or copy_the_rest()

    for change in (
        lambda: train(engine, 1),
        lambda: runtime.utils.safe_set_full_fp32_param(weight, torch.ones(7, 7)),
        lambda: runtime.utils.safe_set_full_optimizer_state(weight, torch.ones(7, 7), "exp_avg"),
        edit,
    ):
        at_save = state_of(engine)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Snapshot, "start_copy", slow_copy)
            engine.save_checkpoint(folder / "run", async_save=True)
        change()
        engine.load_checkpoint(folder / "run")
        assert_identical(state_of(engine), at_save)


@pytest.mark.parametrize("mode", [(0, "fp32", None), (2, "bf16", None), (3, "fp32", None), (3, "bf16", "nvme")])
def test_writes_wait_for_the_background_copy(mode, ranks, tmp_path):
    ranks(2).run(changes_during_the_copy, tmp_path, *mode)


def save_tags(folder, tags, resume=None, **options):
    engine = start(seeded(Stack), settings(1))
    if resume:
        engine.load_checkpoint(folder / resume)
    for tag in tags:
        engine.save_checkpoint(folder, tag, **options)
    engine.wait()


@pytest.mark.parametrize("async_save", [False, True])
def test_keep_last_goes_by_the_order_of_saving_also_after_a_rollback(async_save, ranks, tmp_path):
    ranks(2).run(save_tags, tmp_path, ["step100", "step200", "step300", "step400"], keep_last=3, async_save=async_save)
    assert steps_in(tmp_path) == ["step200", "step300", "step400"]
    ranks(2).run(
        save_tags,
        tmp_path,
        ["step210", "step220"],
        resume="step200/zero-manifest.json" if async_save else "step200",
        keep_last=2,
        async_save=async_save,
    )
    assert steps_in(tmp_path) == ["step200", "step210", "step220"]


def test_keep_last_touches_only_complete_native_checkpoints(ranks, tmp_path, copy_of):
    run = copy_of("z1-fp32").run
    ranks(1).run(save_tags, run, ["torn", "lacking", "annotated", "linked", "plain", "named-by-latest"])
    (run / "torn" / "zero-manifest.json").unlink()
    next((run / "lacking").glob("rank-*")).unlink()
    (run / "annotated" / "notes.txt").write_text("mine")
    (run / "linked").symlink_to((run / "linked").rename(tmp_path / "kept"))
    before = tree(tmp_path)
    ranks(1).run(save_tags, run, ["new"], keep_last=1, save_latest=False)
    gone = {name.split("/")[2] for name in before.keys() - tree(tmp_path).keys()}
    assert gone == {"annotated", "plain"}
    assert tree(run / "annotated") == {"notes.txt": b"mine"}
    assert "plain" not in steps_in(run)


def without_frozen(folder):
    engine = engine_of(3)
    train(engine, 1)
    engine.save_checkpoint(folder, exclude_frozen_parameters=True)
    resumed = engine_of(2)
    with Logged() as log:
        resumed.load_checkpoint(folder)
    assert_identical(state_of(resumed), state_of(engine))
    return log.text


def test_excluded_frozen_weights_are_named_by_whoever_reads_the_step(ranks, tmp_path, refusal):
    assert "frozen.weight, frozen.bias" in ranks(2).run(without_frozen, tmp_path / "run")[0]
    assert "frozen.weight, frozen.bias" in refusal(tmp_path / "run")


def hugging_face(folder, lora):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=11,
        hidden_size=8,
        intermediate_size=9,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    model = seeded(LlamaForCausalLM, config)
    if lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    engine, tokens = start(model, settings(3, "bf16")), torch.arange(6)[None]
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
    engine.save_checkpoint(folder, exclude_frozen_parameters=lora)
    return engine(tokens).logits.detach().float().numpy()


def test_a_hugging_face_model_converts_to_a_folder_that_loads(ranks, tmp_path, out):
    from transformers import AutoModelForCausalLM

    logits = ranks(2).run(hugging_face, tmp_path / "run", lora=False)[0]
    ckptsvc.convert(tmp_path / "run", out, dtype="bf16")
    model, info = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(info.values())
    torch.testing.assert_close(model(torch.arange(6)[None]).logits.float(), torch.from_numpy(logits), rtol=0, atol=1e-3)


def test_an_adapters_config_is_saved_as_peft_reads_it(ranks, tmp_path):
    from peft import LoraConfig

    ranks(1).run(hugging_face, tmp_path, lora=True)
    config = LoraConfig.from_pretrained(tmp_path / "global_step1")
    assert (config.r, set(config.target_modules)) == (2, {"q_proj", "v_proj"})


def whole_model(folder, stage):
    engine = engine_of(stage, "bf16")
    train(engine, 1)
    assert engine.save_16bit_model(folder) is True
    engine.save_16bit_model(folder, "model.safetensors", exclude_frozen_parameters=True)
    expected = {
        name: value.bfloat16() if value.is_floating_point() else value for name, value in state_of(engine, ()).items()
    }
    assert_identical(dict(torch.load(folder / "pytorch_model.bin")), expected)
    assert_identical(load_file(folder / "model.safetensors"), {k: v for k, v in expected.items() if "frozen" not in k})
    EdgeCases().load_state_dict(torch.load(folder / "pytorch_model.bin"))


@pytest.mark.parametrize("stage", [1, 3])
def test_save_16bit_model(stage, ranks, tmp_path):
    ranks(2).run(whole_model, tmp_path / "new" / "folder", stage)
