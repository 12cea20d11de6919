"""Write ckptsvc/transforms/architectures/transformers.jsonl from the installed transformers: `make architectures`."""

import json
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers

from ckptsvc.transforms import architectures

from .observe import observe_type
from .tabulate import tabulate
from .tiny import classes_by_model_type

TABLE = Path(architectures.TABLES)


def table_of(model_type, class_names):
    torch.set_num_threads(1)
    return tabulate(model_type, observe_type(model_type, class_names))


def write(tables):
    lines = [{"transformers": transformers.__version__}, *(table for table in tables if table["classes"])]
    TABLE.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))


if __name__ == "__main__":
    types = classes_by_model_type()
    with ProcessPoolExecutor() as pool:
        found = list(pool.map(table_of, types, types.values()))
    write(found)
    print("Cannot be built tiny:", *(table["model_type"] for table in found if not table["classes"]))
