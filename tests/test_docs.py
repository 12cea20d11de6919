"""The manual's examples, run as typed, and its names and links."""

import re
import shlex
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

import ckptsvc
from ckptsvc import catalog, transforms
from ckptsvc.catalog import views
from ckptsvc.cli.app import all_commands
from ckptsvc.formats import Format
from ckptsvc.storage import Store
from tests.support.cases import Case
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
NEEDS_MORE_THAN_A_RUN = re.compile(r"ckptsvc serve|://|--watch")
COMMAND = re.compile(r"(?:^|\) )(ckptsvc [^|#]*)")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines())
    return [(found[1], int("exits with 1" in line)) for line in lines if (found := COMMAND.search(line))]


@pytest.fixture
def beside_a_run(tmp_path, monkeypatch):
    """runs/a, with the steps and the parameter names that `make demo` leaves there."""
    case = Case.named("hf-trainer-z3")
    run = shutil.copytree(case.run, tmp_path / "runs" / "a", ignore=shutil.ignore_patterns(case.step.name))
    for step in (100, 200, 300):
        shutil.copytree(case.step, run / f"global_step{step}")
    (run / "latest").write_text("global_step300")
    shutil.copytree(Case.named("hf-trainer-lora-z3").run, tmp_path / "runs" / "lora")
    ckptsvc.convert(case.run, tmp_path / "models" / "base", to="hf")
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("beside_a_run")
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_commands(page, cli):
    for line, status in commands(page):
        words = shlex.split(line)[1:]
        if NEEDS_MORE_THAN_A_RUN.search(line):
            assert all_commands().parse(words)
        else:
            outcome = cli(*words)
            assert outcome.status in (0, status), f"{line}\n{outcome.stderr}"  # the steps here are copies of one


@pytest.mark.usefixtures("beside_a_run")
@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md", "docs/reference/python.md"])
def test_python(page):
    names = {}
    for block in blocks(ROOT / page, "python"):
        exec(block, names)
    assert names["moment"].shape[1:] == (12,)


def test_the_format_and_the_transform_in_contributing(tmp_path):
    names = vars(catalog) | vars(transforms.base) | {"views": views, "Format": Format}
    for block in blocks(ROOT / "CONTRIBUTING.md", "py"):
        exec(block, names)
    for rank in range(2):
        (tmp_path / f"rank-{rank}.cols").write_bytes(bytes(48))
    read = names["Columns"]().read(Store(), [str(tmp_path)], None)
    assert read.parameters["weight"].weight.shape == (4, 6)
    biased = replace(read, parameters={**read.parameters, "a.bias": replace(read.stored[0], name="a.bias")})
    context = SimpleNamespace(options=SimpleNamespace(drop_biases=True))
    assert list(names["drop_biases"](biased, context).parameters) == ["weight"]


@pytest.mark.parametrize("name", all_commands().by_name)
def test_each_option_is_in_the_manual(name):
    manual = set(re.findall(r"--[a-z-]+", " ".join(page.read_text() for page in PAGES)))
    assert set(re.findall(r"--[a-z-]+", all_commands().by_name[name].parser.format_usage())) <= manual


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    pages = (page.relative_to(index.parent) for page in index.parent.rglob("*.md") if page != index)
    assert [page for page in pages if f"({page}" not in index.read_text()] == []
