"""Sound checkpoints, and putting a fault into one at a place that is found with no code of ckptsvc."""

import re
import struct
import zipfile
import zlib

import torch

from .cases import FIXTURES, bits
from .synthetic import rewrite, write_run

READABLE = sorted({path.name for path in (FIXTURES / "checkpoints").iterdir()} - {"ds0.4-z2"})


def write_intact_run(folder, *layout, step=3, **options):
    """`write_run`, but with second moments that are not negative."""

    def mend(saved):
        wrapper = saved["optimizer_state_dict"]
        for state in (wrapper.get("base_optimizer_state") or wrapper["optimizer_state_dict"])["state"].values():
            state["exp_avg_sq"].abs_()

    truth = write_run(folder, *layout, step=step, **options)
    for path in folder.glob(f"global_step{step}/*_optim_states.pt"):
        rewrite(path, mend)
    return {key: value.abs() if key.endswith("::exp_avg_sq") else value for key, value in truth.items()}


def change_masters(run, step, rank, change):
    """Of a synthetic stage 3 run. The rank's buffer holds its piece of each parameter in turn. Returns the file."""
    path = run / f"global_step{step}/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
    rewrite(path, lambda saved: change(saved["optimizer_state_dict"]["fp32_flat_groups"][0]))
    return path


def plant(files, old, new, *, mend_checksum=True):
    """Replace the one stored occurrence of the tensor `old`'s bytes, and return the file that held it."""
    sought, replacement = bits(old)[2], bits(torch.as_tensor(new, dtype=old.dtype))[2]
    ((path, member, start, at),) = (
        (path, member, start, at)
        for path in files
        for member, start, data in _storages(path)
        for at in range(0, len(data), old.element_size())
        if data.startswith(sought, at)
    )
    whole = bytearray(path.read_bytes())
    whole[start + at : start + at + len(replacement)] = replacement
    if mend_checksum:  # as if the trainer had saved the value
        crc = zlib.crc32(whole[start : start + member.file_size])
        whole = whole.replace(struct.pack("<I", member.CRC), struct.pack("<I", crc))
    path.write_bytes(whole)
    return path


def plant_in_shard(case, key, index, new, **options):
    """`key` is a name of the truth, and `index` counts in row-major order."""
    return plant(case.step.glob("*_optim_states.pt"), case.truth[key].flatten()[index], new, **options)


def flip_in_storage(path, number=0):
    """Flip a bit in one of a file's storages that hold something."""
    _, start, _ = [storage for storage in _storages(path) if storage[2]][number]
    whole = bytearray(path.read_bytes())
    whole[start] ^= 1
    path.write_bytes(whole)


def rank_of(path):
    return int(re.search(r"pp_rank_([0-9]+)", path.name)[1])


def _storages(path):
    whole = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if "/data/" in member.filename:
                start = member.header_offset + 30 + sum(struct.unpack_from("<HH", whole, member.header_offset + 26))
                yield member, start, whole[start : start + member.file_size]
