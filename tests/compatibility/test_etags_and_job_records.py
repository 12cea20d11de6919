"""ETags, Hub commits and job records stay those of release bbe44ba, so that an upgrade repeats no download or export.

They are hashes of paths, inodes and modification times, which differ in every clone. So this file spells out the
release's formulas, and must not share code with the product.
"""

import hashlib
import json
import math
import shutil
import sqlite3
import struct
from contextlib import closing
from pathlib import Path

import pytest

import ckptsvc
from tests.support.processes import eventually, serving

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODEL = "zero_pp_rank_{}_mp_rank_00_model_states.pt"
OPTIM = "bf16_zero_pp_rank_{}_mp_rank_0{}_optim_states.pt"
STAGE_3 = [MODEL.format(0), *(OPTIM.format(rank, 0) for rank in range(3)), MODEL.format(1), MODEL.format(2)]
# The files of each fixture, in the order in which they are hashed.
FILES = {
    "z3-llama": STAGE_3,
    "hf-trainer-z3": STAGE_3,
    "z2-bf16-everything": ["mp_rank_00_model_states.pt", *(OPTIM.format(rank, 0) for rank in range(3))],
    "autotp-z2": [
        *(f"mp_rank_0{tp}_model_states.pt" for tp in range(2)),
        *(OPTIM.format(rank, tp) for tp in range(2) for rank in range(2)),
    ],
    "dcp-tp4": [".metadata", *(f"__{rank}_{thread}.distcp" for rank in range(4) for thread in range(2))],
}
ASSETS = ["config.json", "generation_config.json"]
STORED_OPTIONS = {
    "optimizer": False,
    "dtype": "fp32",
    "shard_dirs": [],
    "tp_rules": None,
    "assets_from": None,
    "allow_missing": False,
    "include": [],
    "exclude": [],
    "trainable_only": False,
    "adapter": False,
    "strip_prefix": None,
    "rename": [],
    "tied": "copy",
    "max_shard_size": None,
}


class Verbatim(str):
    __repr__ = str.__str__


def sha256(text):
    return hashlib.sha256(text if isinstance(text, bytes) else text.encode()).hexdigest()


def identity(path):
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ino


def file_text(path, rank=None):
    size, modified, inode = identity(path)
    return Verbatim(f"File(path={str(path)!r}, size={size}, modified_ns={modified}, inode={inode}, rank={rank})")


def source_version(case, step):
    return sha256(repr([(name, *identity(step / name)) for name in FILES[case]]))


def first_fragment_text(checkpoint, name, state):
    row = checkpoint.describe(name).fragments[state][0]
    file = file_text(Path(checkpoint.path) / row.file, row.rank)
    box = row.corner and f"Box(corner={tuple(row.corner)}, shape={tuple(row.shape)})"
    strides = row.strides and tuple(row.strides)
    return f"Fragment(start={row.start}, stop={row.stop}, file={file}, offset={row.offset}, {strides=}, box={box})"


def safetensors_etag(case, checkpoint, content, source_of):
    """`source_of` gives the parameter and the state for a name in the file."""
    head = content[: 8 + struct.unpack_from("<Q", content)[0]]
    entries = {name: entry for name, entry in json.loads(head[8:]).items() if name != "__metadata__"}
    fragments = [
        first_fragment_text(checkpoint, *source_of(name)) if math.prod(entry["shape"]) else "None"
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"])
    ]
    return sha256(source_version(case, Path(checkpoint.path)).encode() + head + "".join(fragments).encode())[:40]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("released").resolve() / "root"
    for case in FILES:
        shutil.copytree(FIXTURES / "checkpoints" / case / "checkpoint", root / case)
    return root


@pytest.fixture(scope="module")
def server(root):
    with serving(root, "--data-dir", root.parent / "data") as client:
        yield client


def id_of(server, case):
    (item,) = (item for item in server.get("/v1/checkpoints").json()["items"] if f"/{case}/" in f"/{item['name']}/")
    return item["id"]


@pytest.mark.parametrize("case", FILES)
def test_etags_of_downloads(server, root, case):
    checkpoint, url = ckptsvc.open(root / case), f"/v1/checkpoints/{id_of(server, case)}"
    name = next(row.name for row in checkpoint.parameters() if len(row.states) > 1)
    for path, source_of in {
        "files/model.safetensors": lambda key: (key, "weight"),
        "files/model.safetensors?dtype=bf16": lambda key: (key, "weight"),
        "files/optimizer.safetensors": lambda key: key.rsplit(".", 1),
        f"parameters/{name}/state": lambda key: (name, key),
    }.items():
        response = server.get(f"{url}/{path}").raise_for_status()
        assert response.headers["etag"] == f'"{safetensors_etag(case, checkpoint, response.content, source_of)}"', path
    response = server.get(f"{url}/files/optimizer.json")
    version = source_version(case, Path(checkpoint.path))
    assert response.headers["etag"] == f'"{sha256(version.encode() + response.content)[:40]}"'


def test_checkpoint_ids_and_hub_commits(server, root):
    case = "hf-trainer-z3"
    id, checkpoint = id_of(server, case), ckptsvc.open(root / case)
    assert id == f"root-hf-trainer-z3-global_step3-{sha256(checkpoint.path)[:10]}"
    version, copied = source_version(case, Path(checkpoint.path)), root / case / "generation_config.json"
    fragment = (
        f"Fragment(start=0, stop={identity(copied)[0]}, file={file_text(copied)}, offset=0, strides=None, box=None)"
    )
    for branch, first_digit in {"main": "3", "bf16": "b", "fp16": "f"}.items():
        config, weights = (
            server.get(f"/hub/{id}/resolve/{branch}/{name}", follow_redirects=True).content
            for name in ("config.json", "model.safetensors")
        )
        etags = {
            "config.json": sha256(version.encode() + config)[:40],
            "generation_config.json": sha256(version + fragment)[:40],
            "model.safetensors": safetensors_etag(case, checkpoint, weights, lambda key: (key, "weight")),
        }
        commit = first_digit + sha256(ascii([id, *etags.items()]))[:39]
        assert server.get(f"/hub/api/models/{id}/revision/{branch}").json()["sha"] == commit


def test_a_job_stores_its_options_and_result_under_the_same_names(server, root):
    options = {"dtype": "bf16", "exclude": ["*.bias"], "rename": ["model.=m."], "tied": "once", "max_shard_size": "9kB"}
    job = server.post("/v1/jobs", json={"checkpoints": [id_of(server, "z3-llama")], "options": options}).json()
    eventually(lambda: server.get(f"/v1/jobs/{job['id']}").json()["state"] == "succeeded")
    assert job["options"].items() >= (STORED_OPTIONS | options).items()
    with closing(sqlite3.connect(root.parent / "data" / "jobs.sqlite")) as database:
        ((stored, result),) = database.execute("SELECT recipe, result FROM jobs JOIN items ON job = id")
    assert json.loads(stored).items() >= (STORED_OPTIONS | options).items()
    assert json.loads(result).keys() >= {"files", "warnings", "input_version", "output_version", "code", "message"}


def record_batch(out, step, input_version, options):
    """Write the database that the release left after it converted `step`."""
    output = out / step.name
    files = {path.name: identity(path) for path in sorted(output.iterdir())}
    result = {
        "files": {name: size for name, (size, _, _) in files.items()},
        "warnings": [],
        "input_version": input_version,
        "output_version": " ".join(sha256(ascii((name, *about[:2])))[:16] for name, about in files.items()),
        "code": None,
        "message": "",
    }
    (out / ".ckptsvc").mkdir()
    with closing(sqlite3.connect(out / ".ckptsvc" / "jobs.sqlite")) as database, database:
        database.executescript((FIXTURES / "formats" / "jobs-1" / "jobs.sql").read_text())
        database.execute("DELETE FROM items WHERE state != 'succeeded'")
        database.execute(
            "UPDATE jobs SET state = 'succeeded', finished_at = created_at, recipe = ?, folder = ?",
            (json.dumps(STORED_OPTIONS | options), bytes(out)),
        )
        database.execute(
            "UPDATE items SET key = :name, name = :name, source = :source, output = :output, result = :result",
            {"name": step.name, "source": bytes(step), "output": bytes(output), "result": json.dumps(result)},
        )


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        ("--dtype bf16 --optimizer", {"optimizer": True, "dtype": "bf16"}),
        (
            "--max-shard-size 9kB --tied once --rename a=b --strip-prefix model. --trainable-only --exclude *norm* "
            "--include *.weight --allow-missing",
            {
                "allow_missing": True,
                "include": ("*.weight",),
                "exclude": ("*norm*",),
                "trainable_only": True,
                "strip_prefix": "model.",
                "rename": ("a=b",),
                "tied": "once",
                "max_shard_size": "9kB",
            },
        ),
    ],
)
def test_batch_skips_what_the_release_converted(root, cli, tmp_path, flags, options):
    run, out = root / "hf-trainer-z3", tmp_path.resolve()
    step = run / "global_step3"
    assert not cli("convert", step, out / step.name, "--no-fsync", *flags.split()).status
    assets = [(name, file_text(run / name)) for name in ASSETS]
    record_batch(out, step, sha256(ascii((1, source_version(run.name, step), assets, None, options))), options)

    def states(*words):
        return [item["state"] for item in json.loads(cli("batch", run, out, "--json", *words).stdout)["items"]]

    assert states(*flags.split(), "--dtype", "fp16", "--dry-run") == ["due"]
    assert states(*flags.split()) == ["skipped"]
