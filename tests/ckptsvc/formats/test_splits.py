"""Tensor-parallel cuts against DeepSpeed's own way of taking a piece out of a parameter."""

import pytest
import torch

from ckptsvc.formats.deepspeed.parallel import splits


def rebuilt(cut, pieces):
    whole = torch.full(cut.shape, -1)
    for rank, (corner, shape), origin in cut.blocks:
        target, source = (
            tuple(slice(at, at + n) for at, n in zip(start, shape, strict=True)) for start in (corner, origin)
        )
        assert (whole[target] == -1).all()
        whole[target] = pieces[rank][source]
    return whole


@pytest.mark.parametrize(
    ("view", "dim", "widths"),
    [
        ((12, 5), 0, [[2, 1, 1], [0, 1, 1], [2, 2, 2]]),
        ((3, 4, 5), 1, [[3, 1]]),
        ((2, 3, 2, 6), 1, [[1, 0], [1, 1]]),
        ((2, 3, 6), 2, [[1, 2], [2, 1]]),
    ],
)
def test_fused_and_uneven_parts(view, dim, widths):
    from deepspeed.checkpoint.affine import sub_param_map

    recorded = sub_param_map(view, [sum(part) for part in widths], widths, dim)
    whole = torch.arange(torch.Size(view).numel()).view(-1, view[-1])
    folded = [recorded.extract(whole.view(view), rank) for rank in range(len(widths[0]))]
    pieces = [piece.flatten(0, -2) for piece in folded]
    shapes = [tuple(piece.shape) for piece in pieces]
    assert torch.equal(rebuilt(splits.from_affine_map(shapes, recorded.to_dict()), pieces), whole)
    assert torch.equal(rebuilt(splits.in_view(shapes, view, dim, widths), pieces), whole)
