"""Each target takes bytes, returns whether they were accepted, and raises only where it has found a fault."""

from functools import cache, partial

from . import parsers
from .checkpoints import Checkpoints
from .parsers import Parser


def _from(*patterns):
    return cache(partial(parsers.fixtures, *patterns))


TARGETS = {
    "pickle": Parser(parsers.torch_pickle, cache(parsers.torch_pickle_seeds)),
    "plain-pickle": Parser(parsers.plain_pickle, cache(parsers.plain_pickle_seeds)),
    "state-dict": Parser(parsers.state_dict_items, cache(parsers.state_dict_seeds)),
    "zip": Parser(parsers.zip_directory, _from("checkpoints/z2-one-rank/checkpoint/*/*optim_states.pt")),
    "legacy": Parser(parsers.torch_file, _from("checkpoints/z2-legacy-container/checkpoint/*/*_0_*optim_states.pt")),
    "safetensors-header": Parser(parsers.safetensors_header, cache(parsers.safetensors_seeds)),
    "manifest": Parser(parsers.manifest, _from("formats/native-1/run/*/zero-manifest.json")),
    "dcp-metadata": Parser(
        parsers.dcp_metadata, _from("checkpoints/dcp-tp-accelerate/checkpoint/*/pytorch*/.metadata")
    ),
    "range": Parser(parsers.http_range, parsers.http_range_seeds),
    "deepspeed": Checkpoints(*(f"checkpoints/{name}/checkpoint" for name in ("z[0-3]-*", "ds0.[0-9]*-z[23]"))),
    "layouts": Checkpoints(
        *(f"checkpoints/{name}/checkpoint" for name in ("auto*", "*moe-*", "muon-*", "pipe-*", "universal-z3"))
    ),
    "dcp": Checkpoints("checkpoints/dcp-*/checkpoint"),
    "megatron": Checkpoints("trainers/megatron*/checkpoint"),
    "verl": Checkpoints("trainers/verl*/checkpoint"),
    "torch": Checkpoints(*(f"trainers/{name}/checkpoint" for name in ("hf-*", "lightning-plain", "nanogpt"))),
    "dcp-encodings": Checkpoints("trainers/dcp-*/checkpoint"),
    "native": Checkpoints("formats/native-1/run"),
    "export": Checkpoints("formats/export-1/*"),
}
