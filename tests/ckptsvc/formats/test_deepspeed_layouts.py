"""What must be refused, or said, for experts, pipelines, tensor parallelism, NVMe and the universal form.

test_fixtures.py converts each of them bit for bit.
"""

import json
import shutil

import pytest
import torch

import ckptsvc
from tests.support.cases import Case, assert_export_is, assert_same_tensors, load_export, write_json
from tests.support.synthetic import rewrite, write_nvme_run

LLAMA_RULES = {
    "*.o_proj.weight": 1,
    "*.down_proj.weight": 1,
    "*_proj.weight": 0,
    "lm_head.weight": 0,
    "*norm.weight": "replicated",
    "model.embed_tokens.weight": "replicated",
}
MASTERS = "single_partition_of_fp32_groups"
MEGATRON_INFO = {
    "universal_checkpoint_version": 0.2,
    "tp_replicated_parameter_patterns": [r"\d+.norm"],
    "parameter_with_row_parallelism_patterns": [r"\d+.rows"],
    "parameter_with_sub_params": [{"patterns": [r"\d+.qkv"], "shape": ((4, 4, 4), 3), "partition_dim": 0}],
}


def change_models(case, change):
    for path in case.step.glob("mp_rank_*_model_states.pt"):
        rewrite(path, change)
    return case


@pytest.fixture
def unrecorded(copy_of):
    """As AutoTP saved before it recorded anything."""

    def forget(tree):
        del tree["universal_checkpoint_info"], tree["checkpoint_parallel_dimensions"]

    return change_models(copy_of("autotp-z2"), forget)


@pytest.fixture
def ruleless(copy_of):
    case = copy_of("pipe-tp-z1")
    (case.run / "tp_rules.json").unlink()
    return change_models(case, lambda tree: tree.pop("checkpoint_parallel_dimensions"))


@pytest.fixture
def rules(tmp_path):
    return lambda content: write_json(tmp_path / "rules.json", content)


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("autotp-z2", "mp_rank_01_model_states.pt"),
        ("autotp-z2", "bf16_zero_pp_rank_1_mp_rank_01_optim_states.pt"),
        ("z2-moe", "layer_0_expert_3_mp_rank_00_model_states.pt"),
        ("z2-moe", "bf16_zero_pp_rank_3_mp_rank_00_optim_states.pt"),
        ("moe-z0", "expp_rank_1_mp_rank_00_optim_states.pt"),
        ("pipe-z1", "mp_rank_01_model_states.pt"),
        ("pipe-z1", "layer_03-model_states.pt"),
        ("nvme-z3", "offloaded_tensors/rank00/exp_avg-1_12.tensor.swp"),
    ],
)
def test_a_lost_file_is_named(name, lost, copy_of, refusal):
    case = copy_of(name)
    (case.step / lost).unlink()
    assert lost.partition("-model")[0] in refusal(case.run)


def test_a_cut_swap_file_is_named(copy_of, refusal):
    case = copy_of("nvme-z3")
    path = case.step / "offloaded_tensors/rank00/1_12.tensor.swp"
    path.write_bytes(path.read_bytes()[:-4096])
    assert refusal(case.run).startswith(f"error: {path} (rank 0) is cut short")


def test_swap_files_of_16_bit_masters_are_refused_by_name(copy_of, refusal):
    case = copy_of("nvme-z3")
    rewrite(case.shard(0, "model"), lambda tree: tree["ds_config"]["bf16"].update(bf16_master_weights_and_grads=True))
    assert "16-bit master weights" in refusal(case.run)


@pytest.mark.parametrize(
    ("name", "template", "complaint"),
    [
        ("autotp-z2", "bf16_zero_pp_rank_0_mp_rank_0{}_optim_states.pt", "renamed"),
        ("z2-moe", "layer_0_expert_{}_mp_rank_00_model_states.pt", "renamed"),
        ("moe-z0", "expp_rank_{}_mp_rank_00_optim_states.pt", "renamed"),
        ("pipe-z0", "layer_0{}-model_states.pt", "renamed"),
    ],
)
def test_a_file_under_another_ranks_name_is_refused(name, template, complaint, copy_of, refusal):
    case = copy_of(name)
    shutil.copy(case.step / template.format(0), case.step / template.format(1))
    assert complaint in refusal(case.run)


def test_experts_in_another_order_than_the_config_says_are_refused(copy_of, refusal):
    case = change_models(
        copy_of("moe-z2-data-first"), lambda tree: tree["ds_config"].pop("use_data_before_expert_parallelism")
    )
    assert "from another step or run" in refusal(case.run)


def test_stage_0_without_its_expert_optimizers_gives_only_the_weights(copy_of, refusal, out):
    case = copy_of("moe-z0")
    for path in case.step.glob("expp_rank_*"):
        path.unlink()
    assert "expp_rank" in refusal(case.run, "--optimizer")
    assert "mixtures.0.deepspeed_moe.experts.deepspeed_experts.3.0.weight" in ckptsvc.convert(case.run, out).from_16_bit


@pytest.mark.parametrize("name", ["pipe-z0", "pipe-z0-fp16"])
def test_a_lost_layer_that_only_the_optimizer_shows(name, copy_of, refusal):
    case = copy_of(name)
    (case.step / "layer_05-model_states.pt").unlink()
    assert "may be lost): a weight of shape [6]" in refusal(case.run)


def test_a_stage_0_master_that_is_unlike_its_weight_is_named(copy_of, out):
    case = change_models(copy_of("z0-bf16"), lambda tree: tree["module"]["embed.weight"].add_(1))
    assert "give to embed.weight differ" in ckptsvc.convert(case.run, out).warnings[0]


def test_a_later_stages_tied_weight_that_is_not_finite_is_damage_and_not_drift(copy_of):
    case = copy_of("pipe-z1-four-stages")
    path = case.step / "bf16_zero_pp_rank_0_mp_rank_03_optim_states.pt"
    rewrite(path, lambda t: [m.data.fill_(torch.nan) for m in t["optimizer_state_dict"][MASTERS]])
    assert any(finding.parameter == "tied_modules.embed.weight" for finding in ckptsvc.verify(case.run).findings)


def test_pipeline_groups_and_degrees(out):
    ckptsvc.convert(Case.named("pipe-z1").run, out, optimizer=True)
    decay, rest = json.loads((out / "optimizer.json").read_text())["groups"]
    assert {"tied_modules.embed.weight", "1.up.weight", "3.up.weight"} <= set(decay["parameters"])
    assert {"1.up.bias", "4.weight"} <= set(rest["parameters"])


def test_unrecorded_pieces_are_refused_by_name(unrecorded, refusal):
    message = refusal(unrecorded.run)
    assert "--tp-rules" in message
    assert all(name in message for name in unrecorded.weights)


def test_rules_join_unrecorded_pieces(unrecorded, rules, cli, out):
    text = "// a comment\n" + json.dumps(LLAMA_RULES | {"nothing.*": 0})[:-1] + ",}"
    outcome = cli("convert", unrecorded.run, out, "--optimizer", "--tp-rules", rules(text))
    assert_export_is(out, unrecorded.truth)
    assert "'nothing.*'" in outcome.stderr


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"*.o_proj.weight": "replicated"}, "copies differ"),
        ({"*norm.weight": 1}, "no dimension 1"),
        ({"lm_head.weight": 1}, "differ in other dimensions"),
        ({"*_proj.weight": {"dim": 0, "parts": 5}}, "do not divide"),
        ({"lm_head.weight": {"dim": 0, "size": 38}}, "only 37"),
    ],
)
def test_rules_that_do_not_fit_are_refused(change, complaint, unrecorded, rules, refusal):
    assert complaint in refusal(unrecorded.run, "--tp-rules", rules(LLAMA_RULES | change))


@pytest.mark.parametrize("text", ["", "[0]", '{"a": "rows"}', '{"a": true}', '{"a": {"dim": 0, "parts": 0}}', "{a 0}"])
def test_malformed_rules_are_wrong_usage(text, unrecorded, rules, cli, out):
    outcome = cli("convert", unrecorded.run, out, "--tp-rules", rules(text))
    assert outcome.status == 2
    assert "rules.json" in outcome.stderr


def test_a_rule_that_stacks_equal_copies_is_questioned(unrecorded, rules, out):
    (warning,) = ckptsvc.convert(unrecorded.run, out, tp_rules=rules(LLAMA_RULES | {"*norm.weight": 0})).warnings
    assert "input_layernorm.weight" in warning
    assert "as split, but all ranks hold the same values" in warning


def test_a_rule_trims_padding(unrecorded, rules, out):
    ckptsvc.convert(unrecorded.run, out, tp_rules=rules(LLAMA_RULES | {"lm_head.weight": {"dim": 0, "size": 30}}))
    assert torch.equal(load_export(out)["lm_head.weight"], unrecorded.truth["lm_head.weight"][:30])


def test_lists_without_an_affine_map(copy_of, out):
    case = change_models(copy_of("autotp-z1-fused"), lambda tree: tree["universal_checkpoint_info"].pop("affine_map"))
    ckptsvc.convert(case.run, out, optimizer=True)
    assert_export_is(out, case.truth)


def test_megatrons_patterns(ruleless, out):
    change_models(ruleless, lambda tree: tree.update(universal_checkpoint_info=MEGATRON_INFO))
    ckptsvc.convert(ruleless.run, out, optimizer=True)
    assert_export_is(out, ruleless.truth)


@pytest.mark.parametrize(
    ("patterns", "complaint"),
    [([], "0.norm, 1.norm, 2.norm, 3.norm (the checkpoint implies"), ([r"(\d+)+.x"], "intricate")],
)
def test_a_replica_that_the_lists_do_not_settle_is_not_stacked(patterns, complaint, ruleless, refusal):
    info = MEGATRON_INFO | {"tp_replicated_parameter_patterns": patterns}
    change_models(ruleless, lambda tree: tree.update(universal_checkpoint_info=info))
    assert complaint in refusal(ruleless.run)


def test_a_map_with_a_gap_is_refused(copy_of, refusal):
    def drop_a_piece(tree):
        next(iter(tree["universal_checkpoint_info"]["affine_map"]["params"].values()))["ranks"][1]["pieces"].clear()

    assert "q_proj.weight (the pieces hold 144 of its 288" in refusal(
        change_models(copy_of("autotp-z2"), drop_a_piece).run
    )


def test_the_universal_form_lacking_a_file(copy_of, refusal):
    case = copy_of("universal-z1")
    (case.run / "global_step3_universal/zero/embed.weight/exp_avg.pt").unlink()
    assert "embed.weight/exp_avg.pt is missing" in refusal(case.run)


def test_the_universal_form_that_round_robin_scrambled(copy_of, refusal):
    case = copy_of("universal-z1")
    step = case.run / "global_step3_universal"
    rewrite(step / "zero/embed.weight/fp32.pt", lambda tree: tree.update(param=tree["param"].flip(0)))
    assert "master weights are not the model's" in refusal(case.run)
    rewrite(
        step / "mp_rank_00_model_states.pt",
        lambda t: t["ds_config"]["zero_optimization"].update(round_robin_gradients=True),
    )
    assert "round_robin_gradients" in refusal(case.run)


@pytest.mark.parametrize("listed", [True, False])
def test_the_universal_form_of_tensor_parallel_pieces(listed, ruleless, tmp_path, monkeypatch, refusal, out, capsys):
    from deepspeed.checkpoint import ds_to_universal

    info = MEGATRON_INFO | ({} if listed else {"tp_replicated_parameter_patterns": []})
    degrees = {"pp_degree": 2, "tp_degree": 2}
    change_models(
        ruleless, lambda tree: tree.update(universal_checkpoint_info=info, checkpoint_parallel_dimensions=degrees)
    )
    universal = tmp_path / "universal" / "global_step3"
    monkeypatch.setattr("sys.argv", ["", "--input_folder", str(ruleless.step), "--output_folder", str(universal)])
    monkeypatch.setattr(ds_to_universal, "_do_parallel_work", lambda work, chunks, _: list(map(work, chunks)))
    ds_to_universal.main(ds_to_universal.parse_arguments())
    capsys.readouterr()
    if listed:
        ckptsvc.convert(universal, out, optimizer=True)
        assert_export_is(out, ruleless.truth)
    else:
        assert "equal copies of 0.norm, 1.norm" in refusal(universal)


def test_older_experts_without_recorded_names_give_only_the_weights(copy_of, refusal, out):
    case = copy_of("ds0.16-moe-z2")
    for path in case.step.glob("*zero_pp_rank_*"):
        rewrite(path, lambda tree: tree["optimizer_state_dict"].pop("param_slice_mappings"))
    assert "did not record" in refusal(case.run, "--optimizer")
    assert "not from the masters" in ckptsvc.convert(case.run, out).warnings[0]
    assert_same_tensors(load_export(out), {name: value.bfloat16().float() for name, value in case.weights.items()})


def test_older_experts_without_their_shards_are_refused(copy_of, refusal):
    case = copy_of("ds0.16-moe-z2")
    for path in case.step.glob("*zero_pp_rank_*"):
        path.unlink()
    assert "optim_states.pt (rank 0)" in refusal(case.run)


def test_swap_files_of_several_ranks(tmp_path, out):
    truth = write_nvme_run(tmp_path / "run", [{"a": (7, 5), "b": (3,)}, {"c": (4,)}])
    ckptsvc.convert(tmp_path / "run", out, optimizer=True)
    assert_export_is(out, truth)
