"""A made-up format, written against the Format interface alone, works in every front end."""

import inspect
import json
import math
import zlib

import numpy as np
import pytest
import torch
from safetensors.torch import load

import ckptsvc
from tests.support.cases import load_export
from tests.support.processes import serving

WEIGHTS = {"a.weight": torch.arange(24.0).reshape(4, 6), "b.weight": -torch.arange(8.0).reshape(2, 4)}


def register():
    """Each rank saves its columns of each tensor in `rank-N.cols`. `columns.json` has the shapes and checksums."""
    import json
    import math

    from ckptsvc.catalog import Catalog, Checksums, DType, Extent, Parameter, SingleFile, Tensor, Training, views
    from ckptsvc.formats import Format, registry

    class Columns(Format):
        name = "columns"

        def is_own_file(self, name):
            return name == "columns.json"

        def read(self, store, paths, options):
            index = store.file(f"{paths[0]}/columns.json")
            with store.reader() as reader:
                about = json.loads(reader.read_document(index))
            files = [store.file(f"{paths[0]}/rank-{rank}.cols", rank) for rank in range(len(about["crcs"]))]
            parameters, offset = {}, 0
            for name, shape in about["shapes"].items():
                pieces = [Tensor(tuple(shape), DType.F32, SingleFile(file, offset)) for file in files]
                parameters[name] = Parameter(name, "trainable", views.concatenate(pieces, 1))
                offset += 4 * math.prod(shape)
            checksums = {f: Checksums([Extent(0, f.size, crc)]) for f, crc in zip(files, about["crcs"], strict=True)}
            training = Training(about["step"], world_size=len(files))
            return Catalog(self.name, paths[0], (index, *files), parameters, training=training, checksums=checksums)

    registry.FORMATS.append(Columns())


@pytest.fixture
def run(tmp_path):
    from ckptsvc.formats import registry

    for step in (9, 10):
        (folder := tmp_path / "run" / f"save-{step}").mkdir(parents=True)
        ranks = [{name: (value * step).chunk(2, 1)[rank] for name, value in WEIGHTS.items()} for rank in range(2)]
        data = [b"".join(piece.contiguous().numpy().tobytes() for piece in pieces.values()) for pieces in ranks]
        for rank, content in enumerate(data):
            (folder / f"rank-{rank}.cols").write_bytes(content)
        shapes = {name: piece.shape for name, piece in ranks[0].items()}
        about = {"step": step, "shapes": shapes, "crcs": list(map(zlib.crc32, data))}
        (folder / "columns.json").write_text(json.dumps(about))
    (tmp_path / "run" / "config.json").write_text("{}")
    register()
    yield tmp_path / "run"
    registry.FORMATS.pop()


def test_inspect_and_convert(run, cli, out):
    summary = json.loads(cli("inspect", run, "--json").stdout)
    assert (summary["format"], summary["step"], summary["world_size"]) == ("columns", 10, 2)
    assert cli("convert", run, out, "--step", 9, "--dtype", "bf16").status == 0
    torch.testing.assert_close(load_export(out), {name: (9 * value).bfloat16() for name, value in WEIGHTS.items()})
    assert (out / "config.json").exists()


def test_verify_names_the_damaged_rank(run):
    assert ckptsvc.verify(run).verdict == "intact"
    values = np.fromfile(run / "save-10" / "rank-1.cols", np.float32)
    values[0] = math.pi
    values.tofile(run / "save-10" / "rank-1.cols")
    result = ckptsvc.verify_run(run)
    assert result.last_intact_step == 9
    assert {(finding.file, finding.rank) for finding in result.steps[1].findings} == {("rank-1.cols", 1)}


def test_serve(run):
    with serving(run, before=f"{inspect.getsource(register)}\nregister()") as client:
        newest = client.get("/v1/checkpoints").json()["items"][-1]
        served = load(client.get(f"/v1/checkpoints/{newest['id']}/files/model.safetensors").content)
    torch.testing.assert_close(served, {name: 10 * value for name, value in WEIGHTS.items()})
