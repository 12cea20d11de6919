"""What programs may rely on. A line of public_names.txt is never removed or changed, and a new name adds its lines.

`python -m tests.test_public_names` adds them.
"""

import ast
import contextlib
import dataclasses
import inspect
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import types
import typing
from pathlib import Path

import ckptsvc
import runtime
from ckptsvc.cli.app import all_commands, run
from tests.support.processes import ROOT, serving

PROMISED = Path(__file__).with_name("public_names.txt")
CASE = Path(__file__).with_name("fixtures") / "checkpoints" / "z3-llama" / "checkpoint"
NAME = "lm_head.weight"
# The keys of these JSON objects come from the checkpoint.
KEYED_BY_DATA = {"files", "fragments", "hyperparameters", "model_parallel", "options", "overflows", "settings"}
ENGINE_ATTRIBUTES = """
import torch, torch.distributed as dist, runtime
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
config = {"train_batch_size": 1, "optimizer": {"type": "Adam"}, "zero_optimization": {"stage": 1}}
engine = runtime.initialize(model=torch.nn.Linear(2, 2), config=config)[0]
print(*vars(engine), *engine._modules)
"""


def is_ours(value):
    return getattr(value, "__module__", "").split(".")[0] in ("ckptsvc", "runtime")


def arguments(name, function):
    """Positions and plain defaults are promises too."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            place = "*" if parameter.kind is parameter.KEYWORD_ONLY else position
            plain = isinstance(parameter.default, str | int | float | tuple | None)
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}" if plain else "=..."
            yield f"{name}({place}: {parameter.name}{default})"


def python_names(name, value, made_by_us=()):
    yield name
    if isinstance(value, types.ModuleType):
        for member in value.__all__:
            yield from python_names(f"{name}.{member}", getattr(value, member), made_by_us)
    elif inspect.isclass(value) and is_ours(value):
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
        elif value not in made_by_us and not issubclass(value, Exception) and is_ours(value.__init__):
            yield from arguments(name, value.__init__)
        members = {key for kind in value.__mro__ if is_ours(kind) for key in vars(kind) if not key.startswith("_")}
        for member in members:
            found = getattr(value, member, None)
            if getattr(found, "hooked", False) and not is_ours(found):
                continue  # torch copies its `step` into an optimizer's class when the first instance is made
            yield from python_names(f"{name}.{member}", found if inspect.isfunction(found) else None)
    elif inspect.isfunction(value) and is_ours(value):
        yield from arguments(name, value)


def command_names():
    for name, command in all_commands().by_name.items():
        for action in command.parser._actions:
            yield from (f"ckptsvc {name} {word}" for word in action.option_strings or [action.metavar])


def runtime_names():
    yield from (name for name in python_names("runtime", runtime, [runtime.Engine]) if "DeepSpeedEngine." not in name)
    yield from python_names("runtime.accelerator.get_accelerator", runtime.accelerator.get_accelerator)
    accelerator = type(runtime.get_accelerator())
    yield from python_names("runtime.get_accelerator()", accelerator, [accelerator])
    # In a process of its own, because an engine needs a process group.
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu"}
    printed = subprocess.check_output([sys.executable, "-c", ENGINE_ATTRIBUTES], cwd=ROOT, env=env, text=True)
    yield from (f"runtime.Engine.{name}" for name in printed.splitlines()[-1].split() if not name.startswith("_"))


def http_names(server):
    document = server.get("/openapi.json").json()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield (route := f"{method.upper()} {path}")
            yield f"{route} operationId {operation['operationId']}"
            yield from (f"{route} {p['in']} {p['name']}" for p in operation.get("parameters", []) if p["in"] != "path")
    for name, schema in document["components"]["schemas"].items():
        yield f"JSON {name}"
        for field, about in schema.get("properties", {}).items():
            yield f"JSON {name}.{field}"
            yield from (f"JSON {name}.{field} = {value}" for value in about.get("enum", []))


def field_names(name, kind):
    """The fields of a result at any depth. They are read from its types, since a list in a sample may be empty."""
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        for field in (field.name for field in dataclasses.fields(kind) if not field.name.startswith("_")):
            yield f"{name}.{field}"
            yield from field_names(f"{name}.{field}", hints[field])
    else:
        for inner in typing.get_args(kind):
            yield from field_names(name, inner)


def result_names(source, folder):
    checkpoint = ckptsvc.open(source)
    results = {
        "Checkpoint.summary": checkpoint.summary(),
        "Checkpoint.parameters": checkpoint.parameters()[0],
        "Checkpoint.describe": checkpoint.describe(NAME),
        "verify": ckptsvc.verify(source),
        "verify_run": ckptsvc.verify_run(source),
        "stats": ckptsvc.stats(source),
        "stats_over_steps": ckptsvc.stats_over_steps(source),
        "diff": ckptsvc.diff(source, source),
        "reshard": ckptsvc.reshard(source, folder / "resharded", world_size=1, fsync=False),
    }
    for call, result in results.items():
        yield from field_names(f"ckptsvc.{call}()", type(result))
    yield from key_names("ckptsvc.Checkpoint.state()", checkpoint.state(NAME))


def key_names(name, value):
    if isinstance(value, list):
        for item in value:
            yield from key_names(name, item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{name}.{key}"
            is_data = key in KEYED_BY_DATA and isinstance(item, dict)
            yield from key_names(
                f"{name}.{key}", [v for v in item.values() if isinstance(v, list)] if is_data else item
            )


def json_output_names(source, damaged, folder):
    commands = {
        "inspect": [source],
        "inspect NAME": [source, NAME],
        "inspect (error)": [folder / "absent"],
        "convert": [source, folder / "converted", "--no-fsync"],
        "get": [source, NAME, folder / "one.safetensors", "--no-fsync"],
        "reshard": [source, folder / "on-one-rank", "--world-size", 1, "--no-fsync"],
        "batch": [source.parent, folder / "batch", "--dry-run"],
        "verify": [damaged],
        "verify --all": [damaged, "--all"],
        "stats": [source],
        "stats --steps": [source, "--steps", ":"],
        "diff": [source, source],
    }
    for command, words in commands.items():
        with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
            run([command.split()[0], *map(str, words), "--json"])
        yield from key_names(f"ckptsvc {command} --json ", json.loads(printed.getvalue()))


def client_names(server):
    with ckptsvc.Client(str(server.base_url)) as client:
        ids = {item["health"] == "ok": item["id"] for item in client.checkpoints()}
        id, damaged = ids[True], ids[False]
        results = {
            "checkpoints": client.checkpoints(),
            "summary": client.summary(id),
            "parameters": client.parameters(id),
            "describe": client.describe(id, NAME),
            "state": client.state(id, NAME),
            "verify": client.verify(damaged),
            "stats": client.stats(id),
            "diff": client.diff(id, id),
            "files": client.files(id),
            "wait": client.wait(client.submit(id)),
            "jobs": client.jobs(),
        }
    for call, result in results.items():
        yield from key_names(f"ckptsvc.Client.{call}()", result)
    yield from key_names("problem+json ", server.get("/v1/checkpoints/absent").json())


def code_names(promised):
    """Error and finding codes, read from the source. A promised code counts wherever the source still spells it."""
    literals, codes = set(), set()
    for path in Path(ckptsvc.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant):
                literals.add(node.value)
            codes.update(value.value for value in given_as_code(node) if isinstance(value, ast.Constant))
    yield from (f"code {code}" for code in codes if re.fullmatch("[a-z0-9]+(_[a-z0-9]+)+", str(code)))
    yield from (name for name in promised if name.startswith("code ") and name.removeprefix("code ") in literals)


def given_as_code(node):
    if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "code":
        return [node.value]
    if isinstance(node, ast.keyword) and node.arg == "code":
        return [node.value]
    if isinstance(node, ast.Call):
        called = ast.unparse(node.func).rpartition(".")[2]
        if called in ("damaged", "problem", "Finding") or hasattr(getattr(ckptsvc.errors, called, None), "code"):
            return node.args[1:3]
    return []


def public_names(promised):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source, damaged = (shutil.copytree(CASE, folder / "root" / name) for name in ("intact", "damaged"))
        next(damaged.rglob("*optim_states.pt")).write_bytes(b"PK")
        with serving(folder / "root") as server:
            return {
                *python_names("ckptsvc", ckptsvc, made_by_us=[ckptsvc.Checkpoint]),
                *runtime_names(),
                *command_names(),
                *http_names(server),
                *result_names(source, folder),
                *json_output_names(source, damaged, folder),
                *client_names(server),
                *code_names(promised),
            }


def test_every_promised_name_stands_and_every_public_one_is_promised():
    promised = set(PROMISED.read_text().splitlines())
    found = public_names(promised)
    once_required = {re.sub(r"=.*\)$", ")", name) for name in found}  # giving an argument a default breaks nothing
    assert sorted(promised - found - once_required) == []
    assert sorted(found - promised) == []


if __name__ == "__main__":
    promised = set(PROMISED.read_text().splitlines())
    PROMISED.write_text("".join(f"{name}\n" for name in sorted(promised | public_names(promised))))
