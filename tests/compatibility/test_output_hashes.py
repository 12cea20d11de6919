"""Each command writes the same bytes as release bbe44ba did.

`python -m tests.compatibility.test_output_hashes` records the hashes of commands that have none yet. A recorded hash
changes only when the result was wrong.
"""

import hashlib
import json
import shlex
import tempfile
from pathlib import Path

import pytest

from ckptsvc.cli.app import run

FIXTURES = Path(__file__).parents[1] / "fixtures"
RECORD = Path(__file__).with_name("output_hashes.json")
HASHES = json.loads(RECORD.read_text())


def hashes_of_output(command, folder):
    """The second word of `command` is a path under tests/fixtures, and OUT stands for a new path."""
    verb, source, *rest = shlex.split(command)
    words = [word.replace("OUT", str(folder / "out")).replace("FIXTURES", str(FIXTURES)) for word in rest]
    assert not run([verb, str(FIXTURES / source), *words, "--no-fsync"])
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest()[:16] for path in files}


@pytest.mark.parametrize("command", HASHES)
def test_the_output_is_that_of_the_release(command, tmp_path):
    assert hashes_of_output(command, tmp_path) == HASHES[command]


if __name__ == "__main__":
    for command in [command for command, hashes in HASHES.items() if not hashes]:
        with tempfile.TemporaryDirectory() as folder:
            HASHES[command] = hashes_of_output(command, Path(folder))
    lines = [f" {json.dumps(command)}: {json.dumps(hashes)}" for command, hashes in HASHES.items()]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
