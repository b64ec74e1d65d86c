"""The README's figures are the stored rows', and the manual's links and names lead on."""

import pkgutil
import re
import subprocess
import tomllib

import pytest
from pydantic import ValidationError

from docs.tools import reference
from tests.support.manual import ROOT, blocks, commands, words_of
from trtfleet.cli.main import build_parser
from trtfleet.records.campaign import Campaign
from trtfleet.results import current_rows, load_results
from trtfleet.workloads.training.settings import TrainingSettings

README = (ROOT / "README.md").read_text()
COMMANDS = commands(ROOT / "README.md", "sh")
PAGES = sorted([*ROOT.glob("*.md"), ROOT / "examples/README.md", *ROOT.glob("docs/**/*.md")])


def test_the_make_commands_install_and_then_run_the_demo_and_the_tests(tmp_path):
    """This suite is the one, and tests/search runs the other."""
    targets = [line.split()[1] for line in COMMANDS if line.startswith("make ")]
    for target, program in zip(targets, ["trtfleet demo", "-m pytest"], strict=True):
        dry_run = ["make", "-C", ROOT, "-n", target, f"VENV={tmp_path}/new"]
        steps = subprocess.check_output(dry_run, text=True)
        assert re.search(f"-m venv.*pip install.*{program}", steps, re.S)


def test_the_readmes_figures_are_the_measured_rows():
    runtimes = {"PyTorch": "pytorch", "TensorRT": "trt8.5", "TensorRT-RTX": "rtx1.6"}
    rows = current_rows(load_results(ROOT / "benchmarks/resnet18/run")).query("batch_size == 32")
    quoted = re.findall(r"^\| ([\w-]+).*? \| (\w+) \| (\S+ ms .* mJ) \|$", README, re.M)
    assert len(quoted) == 5
    for runtime, precision, figures in quoted:
        row = rows.set_index(["runtime", "precision"]).loc[runtimes[runtime], precision.lower()]
        assert figures == (
            f"{row.latency_ms:.3f} ms | {row.accuracy:.1%} | {row.energy_mj_per_sample:.1f} mJ"
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings}


def test_the_architecture_names_code_that_exists():
    places = re.findall(r"`([\w/]+)\.py: ([\w.]+)`", (ROOT / "docs/architecture.md").read_text())
    assert len(places) > 20
    for file, name in places:
        assert pkgutil.resolve_name(f"trtfleet.{file.replace('/', '.')}:{name}")


def test_the_manual_names_only_commands_flags_and_keys_that_exist():
    for page in PAGES:
        for command in commands(page, "shell"):
            program, *words = words_of(command)
            if program == "trtfleet":
                assert build_parser(words[0]).parse_args(words).execute, command
        for _, text in blocks(page, "toml"):
            tables = tomllib.loads(text)
            if "project" not in tables:
                assert unknown_keys(tables) == [], page


def unknown_keys(tables):
    """An excerpt lacks keys and names files that are not here, so its other errors do not count."""
    kind = TrainingSettings if "train" in tables else Campaign
    try:
        kind.model_validate(tables if "train" in tables else {"models": [{}]} | tables)
    except ValidationError as error:
        return [it["loc"] for it in error.errors() if it["type"] == "extra_forbidden"]
    return []


def test_an_unknown_key_would_be_found():
    assert unknown_keys({"space": {"batch": 1}}) == [("space", "batch")]


def test_the_code_names_pages_that_exist():
    sources = "".join(file.read_text() for file in ROOT.glob("trtfleet/**/*.py"))
    sources += (ROOT / "examples/tutorial.ipynb").read_text()
    pages = set(re.findall(r"(?<!\w/)docs/[\w/-]+\.md", sources))
    assert pages and [page for page in pages if not (ROOT / page).exists()] == []


def test_the_reference_is_that_of_the_code():
    """It also fails on a command, flag, key, column or function with no description."""
    stored = {file.name: file.read_text() for file in reference.FOLDER.iterdir()}
    assert stored == reference.pages(), "Run `make reference`."


def test_a_key_with_no_description_is_refused(monkeypatch):
    monkeypatch.setattr(Campaign.model_fields["space"], "description", None)
    with pytest.raises(ValueError, match="The key space has no description"):
        reference.pages()
