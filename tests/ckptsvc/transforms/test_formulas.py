"""A computed element is the same whatever range it is read with, and also through a view."""

import random

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import ckptsvc
from ckptsvc.catalog import DType, views
from ckptsvc.reading import TensorReader
from ckptsvc.storage import Store
from ckptsvc.transforms import formulas


@pytest.fixture
def read():
    with Store().reader() as reader:
        yield lambda tensor, start, stop: np.frombuffer(TensorReader(reader).read(tensor, start, stop, DType.F32), "f4")


@pytest.mark.parametrize("kind", ["sum", "fp8", "lora", "dora rows", "dora columns"])
def test_any_range_gives_the_same_bits(kind, read, tmp_path, monkeypatch):
    monkeypatch.setattr(formulas, "_CHUNK", 100)
    monkeypatch.setattr(formulas, "_LEFT_ROWS", 16)
    torch.manual_seed(0)
    shapes = {"w": (3, 37, 53), "left": (3, 37, 40), "right": (3, 40, 53), "scales": (3, 5, 4), "m": (3,), "n": (1961,)}
    v = {name: torch.randn(shape) for name, shape in shapes.items()}
    v |= {"codes": v["w"].to(torch.float8_e4m3fn), "half": torch.randn(3, 37, 53).half(), "wide": v["w"].double() / 3}
    save_file(v, tmp_path / "inputs.safetensors")
    t = {name: p.weight for name, p in ckptsvc.open(tmp_path / "inputs.safetensors")._catalog.parameters.items()}
    v = {name: value.double() for name, value in v.items()}
    lora = formulas.LowRankSum(t["w"], t["left"], t["right"], 0.03)
    merged = v["w"] + 0.03 * v["left"] @ v["right"]
    flat = merged.flatten(1)
    computed, expected = {
        "sum": (
            formulas.WeightedSum([t["w"], t["half"], t["wide"]], [0.3, 1, 2], 7),
            (0.3 * v["w"] + v["half"] + 2 * v["wide"]) / 7,
        ),
        "fp8": (
            formulas.BlockScaled(t["codes"], t["scales"], (8, 16)),
            v["codes"] * v["scales"].repeat_interleave(8, 1).repeat_interleave(16, 2)[:, :37, :53],
        ),
        "lora": (lora, merged),
        "dora rows": (
            formulas.Renormalized(lora.as_tensor(), t["m"], False),
            flat * (v["m"] / flat.norm(dim=1))[:, None],
        ),
        "dora columns": (formulas.Renormalized(lora.as_tensor(), t["n"], True), flat * v["n"] / flat.norm(dim=0)),
    }[kind]
    tensor = computed.as_tensor()
    whole = read(tensor, 0, tensor.numel)
    np.testing.assert_allclose(whole, expected.flatten(), rtol=1e-6, atol=2e-6)
    generator = random.Random(0)
    for length in [1, 2, 52, 54, 106, 700, 2500] * 5:
        start = generator.randrange(tensor.numel - length)
        assert read(tensor, start, start + length).tobytes() == whole[start : start + length].tobytes()
    view = views.transpose(views.select(tensor, 0, 1), 0, 1)
    assert read(view, 0, view.numel).tobytes() == whole.reshape(3, 37, 53)[1].T.tobytes()
    assert next(view.fragments()).file.path.endswith("(computed)")


@pytest.mark.parametrize("rank", [1, 16, 500])
def test_the_product_of_rounded_factors_does_not_depend_on_the_order_of_its_sum(rank):
    generator, bits = np.random.default_rng(0), (53 - (rank - 1).bit_length()) // 2
    left = formulas._fixed_point(generator.uniform(0.9, 1, (9, rank)), 1, bits)  # the sums are as large as can be
    right = formulas._fixed_point(generator.uniform(0.9, 1, (rank, 9)), 0, bits)
    assert np.array_equal(left @ right, sum(np.outer(left[:, k], right[k]) for k in reversed(range(rank))))
