"""DeepSpeed checkpoints of any shape, written with torch.save from the format's rules and with no code of ckptsvc."""

import contextlib
import io
import math
from collections import OrderedDict

import torch

STATES = ("exp_avg", "exp_avg_sq")


def padded(flat, length):
    return torch.cat([flat, flat.new_full((length - flat.numel(),), 777.0)])  # padding that would show if it leaked


def write_run(folder, groups, world_size, stage, *, frozen=None, buffers=None, step=3, seed=0, **variant):
    """`groups` is a list of {name: shape}. Returns the truth, keyed like the fixtures'.

    `variant` may have `trimmed`, `alignment` (stages 1 and 2), `sub_group_size` (stage 3), `legacy`, `client_state`,
    and `values` for the weights.
    """
    generator = torch.Generator().manual_seed(seed)
    frozen = {name: torch.randn(shape, generator=generator).bfloat16() for name, shape in (frozen or {}).items()}
    truth = {name: value.float() for name, value in frozen.items()}
    truth |= {name: value.float() if value.is_floating_point() else value for name, value in (buffers or {}).items()}
    for name, shape in (item for group in groups for item in group.items()):
        for suffix in ("", *(f"::{state}" for state in STATES)):
            truth[name + suffix] = torch.randn(shape, generator=generator)
    truth |= variant.get("values", {})
    buffers_of_groups = [_sub_groups(group, world_size, variant.get("sub_group_size", 1e9)) for group in groups]
    flat_shapes = [shapes for split in buffers_of_groups for shapes in split] if stage == 3 else groups
    numbers = iter(range(len(flat_shapes)))
    param_groups = [
        {"lr": 0.1 * (index + 1), "params": [next(numbers) for _ in (split if stage == 3 else [None])]}
        for index, split in enumerate(buffers_of_groups)
    ]
    tag = folder / f"global_step{step}"
    tag.mkdir(parents=True)
    (folder / "latest").write_text(tag.name)

    def save(value, name):
        torch.save(value, tag / name, _use_new_zipfile_serialization=not variant.get("legacy"))

    about = {"ds_version": "0.20.3", "ds_config": {"bf16": {"enabled": True}, "zero_optimization": {"stage": stage}}}
    for rank in range(world_size):
        cut = _stage3_partition if stage == 3 else _flat_partition
        parts = [
            {
                key: cut([truth[name + key] for name in shapes], rank, world_size, key, variant)
                for key in ("", "::exp_avg", "::exp_avg_sq")
            }
            for shapes in flat_shapes
        ]
        state = {
            index: {"step": torch.tensor(float(step)), **{name: part[f"::{name}"] for name in STATES}}
            for index, part in enumerate(parts)
        }
        inner, masters = {"state": state, "param_groups": param_groups}, [part[""] for part in parts]
        if stage == 3:
            optimizer = {"partition_count": world_size, "optimizer_state_dict": inner, "fp32_flat_groups": masters}
        else:
            optimizer = {
                "partition_count": [world_size] * len(groups),
                "base_optimizer_state": inner,
                "single_partition_of_fp32_groups": masters,
                "param_alignment_paddings": [[_gap(truth[name], variant) for name in group] for group in groups],
            }
        save(
            {"optimizer_state_dict": {"zero_stage": stage, **optimizer}, **about},
            f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt",
        )
        if stage == 3 or rank == 0:
            names = [name for group in groups for name in group] + list(frozen)
            module = {name: torch.empty(0).bfloat16() if stage == 3 else truth[name].bfloat16() for name in names}
            pieces = {
                n: _stage3_partition([v], rank, world_size, "", {}) if stage == 3 else v for n, v in frozen.items()
            }
            model = {
                "module": OrderedDict(module | (buffers or {})),
                "buffer_names": list(buffers or {}),
                "param_shapes": [OrderedDict((n, torch.Size(s)) for n, s in shapes.items()) for shapes in flat_shapes],
                "frozen_param_shapes": {name: value.shape for name, value in frozen.items()} if stage > 1 else None,
                "frozen_param_fragments": pieces if stage > 1 else None,
                "shared_params": {},
                "global_steps": step,
                "skipped_steps": 0,
                "dp_world_size": world_size,
                "mp_world_size": 1,
            }
            prefix = f"zero_pp_rank_{rank}_" if stage == 3 else ""
            save(model | about | variant.get("client_state", {}), f"{prefix}mp_rank_00_model_states.pt")
    return truth


def write_model(folder, model):
    """A module's own values, as stage 2 on three ranks would save them in fp32."""
    trained = {name: parameter.detach() for name, parameter in model.named_parameters() if parameter.requires_grad}
    write_run(folder, [{name: value.shape for name, value in trained.items()}], 3, 2, values=trained)
    buffers = [name for name, _ in model.named_buffers()]
    rewrite(
        folder / "global_step3" / "mp_rank_00_model_states.pt",
        lambda tree: tree.update(module=model.state_dict(), buffer_names=buffers),
    )


def rewrite(path, change):
    """Load one file with torch, let `change` alter it, and save it in place."""
    with contextlib.redirect_stdout(io.StringIO()):  # the pickle may import DeepSpeed, which prints
        value = torch.load(path, weights_only=False)
    change(value)
    torch.save(value, path)


def _gap(tensor, variant):
    return -tensor.numel() % variant.get("alignment", 1)


def _flat_partition(tensors, rank, world_size, key, variant):
    flat = torch.cat([padded(tensor.flatten(), tensor.numel() + _gap(tensor, variant)) for tensor in tensors])
    length = 2 * math.ceil(flat.numel() / (2 * world_size))
    partition = padded(flat, length * world_size)[rank * length : (rank + 1) * length].clone()
    return partition[: max(0, flat.numel() - rank * length)] if variant.get("trimmed") and not key else partition


def _stage3_partition(tensors, rank, world_size, key, variant):
    lengths = [math.ceil(tensor.numel() / world_size) for tensor in tensors]
    pieces = zip(tensors, lengths, strict=True)
    return torch.cat([padded(t.flatten(), n * world_size)[rank * n : (rank + 1) * n] for t, n in pieces])


def _sub_groups(group, world_size, size):
    split, filled = [{}], 0
    for name, shape in group.items():
        if filled >= size:
            split.append({})
            filled = 0
        split[-1][name] = shape
        filled += math.ceil(math.prod(shape) / world_size)
    return split


def write_nvme_run(run, groups):
    """Stage 3 on three ranks. The first group is in swap files, which have the same names on every rank."""
    config = {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "nvme"}}}
    truth = write_run(run, groups, 3, 3, client_state={"ds_config": config})
    for rank, path in enumerate(sorted(run.glob("*/*optim_states.pt"))):
        folder = path.parent / "offloaded_tensors" / f"rank{rank:02d}"
        folder.mkdir(parents=True)

        def swap_out(tree, folder=folder):
            masters = tree["optimizer_state_dict"]["fp32_flat_groups"]
            state = tree["optimizer_state_dict"]["optimizer_state_dict"]["state"][0]
            for prefix, tensor in {"": masters[0], **{f"{name}-": state[name] for name in STATES}}.items():
                (folder / f"{prefix}0_1.tensor.swp").write_bytes(tensor.numpy().tobytes().ljust(1024, b"\x7f"))
                tensor.data = torch.empty(0)
            masters[0].ds_id = "0_1"

        rewrite(path, swap_out)
    return truth
