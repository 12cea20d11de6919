"""`load_into` on four ranks, whose parts torch itself joins again."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support.cases import Case, assert_same_tensors
from tests.support.deepspeed_writer import forking_ranks
from tests.support.synthetic import write_run

pytestmark = pytest.mark.timeout(600)
LAYOUTS = ("fsdp", "hybrid", "tp", "fsdp+tp", "columns")
CASE = Case.named("autotp-z2")


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    root = tmp_path_factory.mktemp("dtensors")
    config = transformers.LlamaConfig(
        vocab_size=1001, hidden_size=128, intermediate_size=254, num_hidden_layers=1, num_attention_heads=2
    )
    config.save_pretrained(root)
    with torch.device("meta"):
        shapes = {name: tuple(p.shape) for name, p in transformers.LlamaForCausalLM(config).named_parameters()}
    truth = write_run(root / "large", [shapes], 3, 2)
    write_run(root / "corrupt", [shapes], 3, 2)
    path = next((root / "corrupt").glob("*/*rank_1_*optim_states.pt"))
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    cases = {layout: {"config": str(CASE.run), "source": str(CASE.run), "layout": layout} for layout in LAYOUTS}
    cases |= {
        name: {"config": str(root), "source": str(root / name), "layout": "fsdp"} for name in ("large", "corrupt")
    }
    with forking_ranks("dtensor_loading") as run:
        run("load_all", root, cases, 4, 500)
    return lambda name: (
        load_file(root / f"{name}.safetensors"),
        json.loads((root / f"{name}.json").read_text()),
        truth,
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_weight_and_state_arrives(layout, loaded):
    assert_same_tensors(loaded(layout)[0], CASE.truth)


def test_each_rank_reads_only_its_own_part(loaded):
    found, counts, truth = loaded("large")
    assert_same_tensors(found, truth)
    assert max(counts) < 0.26 * sum(tensor.nbytes for tensor in truth.values())


def test_a_checksum_that_spans_ranks_fails_on_all_of_them(loaded):
    assert loaded("corrupt")[1] == ["checksum_mismatch"] * 4
