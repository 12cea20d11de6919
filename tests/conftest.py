import os
import re
import shutil
from typing import NamedTuple

import pytest

from ckptsvc.cli.app import run

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
pytest.register_assert_rewrite("tests.support")

# `pytest --fast`, which `make check` runs, leaves out the tests marked `slow` and the files that match this: those that
# import a large library, or start ranks, servers or other processes. It does not even import them.
SLOW_SOURCE = re.compile(
    r"^\s*(from|import) (deepspeed|distributed|moto|peft|playwright|schemathesis|subprocess|transformers)\b"
    r"|^\s*from tests\.support\.(\w*at_scale|\w+_writer|buckets)\b|importorskip\(|pytestmark = pytest\.mark\.slow"
    r"|\b(launch|ranks|run_command|serving)\(|^def test\w*\([^)]*\b(client|page|ranks)\b",
    re.MULTILINE,
)
ALWAYS_RUN = ("test_public_names.py", "test_etags_and_job_records.py")  # they guard what users rely on


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="leave out the slow tests")


def pytest_ignore_collect(collection_path, config):
    is_test_file = collection_path.match("test_*.py") and collection_path.name not in ALWAYS_RUN
    return (config.option.fast and is_test_file and bool(SLOW_SOURCE.search(collection_path.read_text()))) or None


def pytest_collection_modifyitems(config, items):
    if config.option.fast:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture
def copy_of(tmp_path):
    """A fixture checkpoint that the test may change."""
    from tests.support.cases import Case  # only after register_assert_rewrite

    return lambda name: Case(shutil.copytree(Case.named(name).folder, tmp_path / name))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


class Outcome(NamedTuple):
    status: int
    stdout: str
    stderr: str


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process."""

    def call(*words):
        try:
            status = run([str(word) for word in words])
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, *capsys.readouterr())

    return call


@pytest.fixture
def refusal(cli, out):
    """Converts, expects exit 1 with one line of error and nothing written, and returns that line."""

    def convert(source, *options):
        before = set(out.parent.iterdir())
        outcome = cli("convert", source, out, *options)
        assert (outcome.status, outcome.stdout) == (1, "")
        assert outcome.stderr.startswith("error: ")
        assert outcome.stderr.count("\n") == 1
        assert set(out.parent.iterdir()) == before
        return outcome.stderr

    return convert
