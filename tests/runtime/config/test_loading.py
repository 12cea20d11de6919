import copy
import json

import pytest
import torch

from runtime import ConfigError
from runtime.config import load_config

CPU = {"device": "cpu"}


def zero(**block):
    return load_config({"zero_optimization": {"stage": 3, **block}}).zero_optimization


@pytest.mark.parametrize("which", ["optimizer", "param"])
@pytest.mark.parametrize(
    ("block", "device"),
    [
        (None, None),
        ({}, None),
        ("none", None),
        ({"device": "none", "pin_memory": True}, None),
        ({"device": "auto"}, None),
        ({"nvme_path": "swap"}, None),
        (CPU, "cpu"),
        ({"device": "nvme", "nvme_path": "swap"}, "nvme"),
    ],
)
def test_the_device_decides_whether_offload_is_on(which, block, device):
    offload = getattr(zero(**{f"offload_{which}": block}), f"{which}_offload")
    assert (offload and offload.device) == device


@pytest.mark.parametrize(("old", "which"), [("cpu_offload", "optimizer"), ("cpu_offload_param", "param")])
@pytest.mark.parametrize("value", [True, False])
def test_deprecated_offload_keys(caplog, old, which, value):
    assert (getattr(zero(**{old: value}), f"{which}_offload") is not None) == value
    assert f"{old} is deprecated" in caplog.text
    with pytest.raises(ConfigError, match=f"both are set. Remove {old}"):
        zero(**{old: value, f"offload_{which}": CPU})


def test_offload_that_the_stage_lacks_is_reported(caplog):
    assert zero(stage=2, offload_param=CPU).param_offload is None
    assert "offload_param is ignored in stage 2" in caplog.text


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"zero_optimization": {"stag": 2}}, "Did you mean zero_optimization.stage?"),
        ({"zero_optimization": {"gradient_clipping": 1}}, "Did you mean gradient_clipping, at the top level?"),
        ({"zero_optimization": {"cpu_offload_params": True}}, "Did you mean zero_optimization.cpu_offload_param?"),
        ({"optimizer": {"type": "Adam", "lr": 1}}, "Did you mean optimizer.params.lr?"),
        ({"steps_per_print": float("-inf")}, "steps_per_print is -inf"),
        ({"zero_optimization": {"stage": 4}}, "zero_optimization.stage is 4"),
        ({"zero_optimization": {"offload_param": {"device": "disk"}}}, "offload_param.device is 'disk'"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, "needs nvme_path"),
        ({"zero_optimization": {"offload_param": {"device": "nvme", "nvme_path": ""}}}, "needs nvme_path"),
        ({"train_batch_size": 2.5}, "train_batch_size is 2.5"),
        ({"gradient_clipping": True}, "gradient_clipping is True"),
        ({"bf16": True}, "bf16 is True, but it should be a block"),
        ({"fp16": {"enabled": True}, "bf16": {"enabled": True}}, "Choose one"),
        ({"optimizer": {"params": {}}}, "optimizer.type is missing"),
        ({"optimizer": {"type": "Adam", "params": {"lr": "auto"}}}, 'optimizer.params.lr is "auto"'),
        ({"optimizer": {"type": "Adam", "params": {"lr": None}}}, "optimizer.params.lr is null"),
        ({"optimizer": {"type": "Adam", "params": {"lr": float("inf")}}}, "optimizer.params.lr is inf"),
        ({"amp": {"enabled": True}}, "amp is not implemented"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, "would change results"),
        ({"tensor_parallel": {"autotp_size": 2}}, "autotp_size is not implemented"),
        ({"managed_gradient_accumulation": False}, "would change results"),
        ({"gradient_allreduce_op": "sum"}, "would change results"),
    ],
)
def test_a_bad_config_names_the_key_and_the_fix(config, message):
    with pytest.raises(ConfigError) as error:
        load_config(config)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"zero_optimisation": {"stage": 2}}, "Did you mean zero_optimization?"),
        ({"stage": 2}, "Did you mean zero_optimization.stage?"),
        ({"offload_optimizer": CPU}, "Did you mean zero_optimization.offload_optimizer?"),
        ({"zero_optimization.stage": 2}, "nested blocks"),
        ({"tensor_parallel.autotp_size": 2}, "nested blocks"),
        ({"monitor_config": {"enabled": False}, "comms_config": {"verbose": False}}, "comms_config is not a known"),
    ],
)
def test_unknown_and_dotted_top_level_keys_get_a_warning_as_deepspeed_ignores_them(caplog, config, message):
    assert load_config(config) == load_config({})
    assert message in caplog.text


@pytest.mark.parametrize("value", ["Infinity", '"inf"', "1e999", "Infinity, // never\n"])
def test_an_infinite_steps_per_print_means_never(tmp_path, value):
    (tmp_path / "ds.json").write_text(f'{{"steps_per_print": {value}}}')
    assert load_config(tmp_path / "ds.json").steps_per_print is None


def test_before_initialize_the_optimizer_and_the_scheduler_may_still_be_auto(caplog):
    source = {"scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"}}, "train_batch_size": "auto"}
    assert load_config(source | {"bf16": {"enabled": True}}, before_initialize=True).dtype == torch.bfloat16
    assert not caplog.text


def test_node_local_storage_is_refused_only_on_several_machines(monkeypatch, caplog):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    load_config({"checkpoint": {"use_node_local_storage": False}})
    assert not caplog.text
    with pytest.raises(ConfigError, match="save_on_each_node"):
        load_config({"checkpoint": {"use_node_local_storage": True}})
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    load_config({"checkpoint": {"use_node_local_storage": True}})
    assert "ignored: checkpoint.use_node_local_storage" in caplog.text


def test_what_cannot_change_results_is_ignored_with_a_warning(caplog):
    load_config({"amp": {"enabled": False}, "wandb": {"enabled": False}, "zero_optimization": {"reduce_scatter": True}})
    assert not caplog.text
    load_config({"tensorboard": {"enabled": True}, "zero_optimization": {"round_robin_gradients": True}})
    assert "ignored: tensorboard, zero_optimization.round_robin_gradients" in caplog.text


def test_auto_gets_the_default_and_the_source_is_untouched(caplog):
    source = {"bf16": {"enabled": "auto"}, "gradient_clipping": "auto", "zero_optimization": {"cpu_offload": True}}
    before = copy.deepcopy(source)
    config = load_config(source)
    assert (config.dtype, config.gradient_clipping, source) == (None, 1.0, before)
    assert "bf16.enabled, gradient_clipping" in caplog.text


@pytest.mark.parametrize(
    ("total", "micro", "accumulation", "expected"),
    [
        (24, 4, None, (24, 4, 3)),
        (24, None, 3, (24, 4, 3)),
        (None, 4, 3, (24, 4, 3)),
        (8, "auto", None, (8, 4, 1)),
        (25, 4, None, None),
        (24, 4, 2, None),
        (1, None, None, None),
        ("auto", "auto", 2, None),
    ],
)
def test_any_two_batch_settings_give_the_third(total, micro, accumulation, expected):
    keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    config = load_config(dict(zip(keys, (total, micro, accumulation), strict=True)))
    if expected is None:
        with pytest.raises(ConfigError, match="train_batch_size"):
            config.batch_sizes(2)
    else:
        assert config.batch_sizes(2) == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_as_people_save_it(tmp_path, encoding):
    text = """{ // café\r
      "_comment": "a // b, }", /* two
      lines */ "train_batch_size": "8",
      "bfloat16": {"enabled": "true"},  # shell style
      "zero_optimization": {"stage": 2.0, "reduce_bucket_size": 5e8, "allgather_bucket_size": "2e8",
        "offload_optimizer": {"device": "NVMe", "nvme_path": "a//b#c"},},
    }"""
    (tmp_path / "ds.json").write_bytes(text.encode(encoding))
    config = load_config(tmp_path / "ds.json")
    block = config.zero_optimization
    assert (config.train_batch_size, config.dtype, block.stage) == (8, torch.bfloat16, 2)
    assert json.dumps([block.reduce_bucket_size, block.allgather_bucket_size]) == "[500000000, 200000000]"
    assert block.optimizer_offload.nvme_path.name == "b#c"


def test_hjson_as_deepspeed_reads_it(tmp_path):
    text = "{\n\u00a0train_batch_size: 8\n  zero_optimization: {stage: 3}\n  optimizer: {\n    type: AdamW\n  }\n}"
    (tmp_path / "ds.json").write_text(text, "utf-8")
    config = load_config(tmp_path / "ds.json")
    assert (config.train_batch_size, config.zero_optimization.stage, config.optimizer.type) == (8, 3, "AdamW")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_a_path_keeps_its_accents_in_every_encoding(tmp_path, encoding):
    block = {"stage": 3, "stage3_max_live_parameters": float("inf"), "offload_param": {"nvme_path": "/données/été"}}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": block}, ensure_ascii=False), encoding)
    assert str(load_config(tmp_path / "ds.json").zero_optimization.offload_param.nvme_path) == "/données/été"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a": 1,\n"b" 2}', "line 3"),
        ("{\n\u201cbf16\u201d: {}\n}", "curly quotes"),
        ("// nothing yet", "is empty"),
        ("{ /* open", "never closed"),
        ('{"bf16": {"enabled": True}}', "lower case"),
        ('{"bf16": {}, "bf16": {}}', "bf16 twice"),
        ("[]", "list"),
        (None, "Cannot read"),
    ],
)
def test_an_unreadable_file(tmp_path, text, message):
    if text is not None:
        (tmp_path / "ds.json").write_text(text, "utf-8")
    with pytest.raises(ConfigError, match=message):
        load_config(str(tmp_path / "ds.json"))
