"""The tutorial, the how-tos and the README, as written. Only the timings are shortened."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from testbed.campaigns import QUICK
from tests.support.manual import DOCS, ROOT, blocks, commands, follow, words_of
from trtfleet import cluster
from trtfleet.cli.main import main
from trtfleet.records.campaign import load_campaign
from trtfleet.results import current_rows, load_results

TUTORIAL, HOW_TO = DOCS / "tutorial.md", DOCS / "how-to"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the files that are built, so that a build leaves nothing in the checkout."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "trtfleet", folder / "trtfleet", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Source"]):
        subprocess.run([*git, *words], check=True)
    return folder


def install(requirement, folder):
    """A new `.venv` with `requirement`, which borrows only the dependencies from this one."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / ".venv"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / ".venv/bin/python"]
    subprocess.run([*pip, "install", "-q", "--no-deps", requirement], cwd=folder, check=True)
    (site,) = folder.glob(".venv/lib/python*/site-packages")
    # A folder named in a .pth file has its own .pth files ignored, the editable install's too.
    (site / "dependencies.pth").write_text(str(Path(pytest.__file__).parents[1]))
    return site / "trtfleet"


def files_of(package):
    files = (
        path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts
    )
    return {path.relative_to(package) for path in files}


def tutorials_requirement(marker, **variables):
    (command,) = (it for it in commands(TUTORIAL, "shell") if marker in it)
    pip, verb, requirement = words_of(command, **variables)
    assert (pip, verb) == ("pip", "install")
    return requirement


@pytest.fixture(scope="module")
def tutorial(source, tmp_path_factory):
    """The folder of a reader who installed the wheel, and what each command printed there."""
    folder = tmp_path_factory.mktemp("tutorial")
    subprocess.run([sys.executable, "-m", "build", "-w", "-o", folder, source], check=True)
    package = install(tutorials_requirement(".whl"), folder)
    assert files_of(package) == files_of(ROOT / "trtfleet")
    path = f"{folder / '.venv/bin'}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": "", "PATH": path}
    printed = {}

    def run(command):
        done = subprocess.run(
            ["sh", "-c", command], cwd=folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        name = words_of(command)[1]
        printed[name] = done.stdout + done.stderr
        if name == "init":
            with (folder / "campaign.toml").open("a") as campaign:
                campaign.write(QUICK)

    follow(TUTORIAL, folder, run)
    return folder, printed


def test_the_tutorial_leads_from_a_wheel_to_an_engine(tutorial):
    folder, printed = tutorial
    assert float(re.search(r"top1 is (\S+)%", printed["init"])[1]) > 85
    ((_, excerpt),) = blocks(TUTORIAL, "toml")
    written = tomllib.loads((folder / "campaign.toml").read_text())
    for table, keys in tomllib.loads(excerpt).items():
        assert keys.items() <= written[table].items()
    rows = current_rows(load_results(folder / "runs/model"))
    assert list(rows["status"]) == ["ok"] * 9
    assert re.search(r"^L4 +fp16 +32 +ok", printed["check"], re.M)
    assert "simulated from measured rows" in printed["capacity"]
    assert "What to ship" in (folder / "runs/model/report.html").read_text()
    repeated = re.search(r"accuracy: (\S+) on .*recorded: (\S+)\)", printed["shipped/run.py"])
    assert repeated[1] == repeated[2]


def test_the_tutorials_git_install_works(source, tmp_path):
    address = f"file://localhost{source}"  # An older pip wants a host in such a requirement.
    package = install(tutorials_requirement("git+", REPOSITORY=address), tmp_path)
    assert files_of(package) == files_of(ROOT / "trtfleet")
    said = subprocess.check_output([tmp_path / ".venv/bin/trtfleet", "--version"], cwd=tmp_path)
    assert said.startswith(b"trtfleet 0.")


@pytest.fixture(scope="module")
def one_ray():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        with cluster.connect():
            yield


@pytest.fixture
def read(tutorial, one_ray, tmp_path, monkeypatch, capsys):
    """Follows a page after the tutorial. One process and one Ray spare each command's start-up."""
    for name in ("model.onnx", "model.onnx.data", "samples.npz"):
        shutil.copy(tutorial[0] / name, tmp_path)
    (tmp_path / "benchmarks").symlink_to(ROOT / "benchmarks")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "trtfleet.records.campaign.load_campaign",
        lambda path, overrides=None: load_campaign(path, tomllib.loads(QUICK) | (overrides or {})),
    )
    printed = []

    def run(command):
        program, *words = words_of(command)
        if program == "make":  # test_docs.py has these.
            return
        if program != "trtfleet":
            subprocess.run(["sh", "-c", command.replace("python", sys.executable, 1)], check=True)
            return
        status = main(words)
        printed.append("".join(capsys.readouterr()))
        # Two short timings on a busy CPU may well differ by more than the threshold.
        assert status == 0 or (words[0], status) == ("compare", 1), f"{command}\n{printed[-1]}"

    def read(page):
        follow(page, tmp_path, run)
        return printed

    return read


def test_the_readme(read, tmp_path):
    read(ROOT / "README.md")
    assert list(tmp_path.glob("*/manifest.json"))


def test_choose_a_gpu(read, tmp_path):
    _, recommended, _ = read(HOW_TO / "choose-a-gpu.md")
    assert load_campaign(tmp_path / "verify.toml").hardware.devices == ("T4", "L4")
    listed = re.findall(r"^ +\d +(\S+) .* (measured|predicted) .* (\S+)$", recommended, re.M)
    bases = {name: basis for name, basis, _ in listed}
    assert bases == {"H100-80GB": "measured", "T4": "predicted", "L4": "predicted"}
    costs = [float(cost) for *_, cost in listed]
    assert costs == sorted(costs)
    assert "What to ship" in (tmp_path / "gpus.html").read_text()


def test_size_a_service(read, tmp_path):
    steady, bursty, served, _ = read(HOW_TO / "size-a-service.md")
    assert "cost_per_month" in steady and "H100" in bursty
    assert "measured under load" in served
    assert "dynamic_batching" in (tmp_path / "served/triton/model/config.pbtxt").read_text()


def test_recover_int8_accuracy(read, tutorial, tmp_path):
    shutil.copytree(tutorial[0] / "runs", tmp_path / "runs")
    *_, quantized = read(HOW_TO / "recover-int8-accuracy.md")
    rows = current_rows(load_results(tmp_path / "runs/recover"))
    assert set(rows["status"]) == {"ok"} and rows["config"].str.contains("keep_float_share").any()
    assert "sensitive" in quantized


def test_debug_an_engine(read):
    """tests/report/test_bisect.py runs this page's bisection, on a model that INT8 ruins."""
    listed, one, two = read(HOW_TO / "debug-an-engine.md")
    assert "build_failed" in listed and "reformatting" in one
    assert "as fast as FP16" in two


def test_gate_an_upgrade(read):
    *_, compared = read(HOW_TO / "gate-an-upgrade.md")
    assert "Compared 4 figures" in compared and "incomparable" not in compared


def test_every_how_to_is_followed():
    """tests/cluster/test_jobs.py runs the cluster's, on its own nodes."""
    pages = {page.stem.replace("-", "_") for page in HOW_TO.glob("*.md")} - {"run_on_a_cluster"}
    assert {f"test_{page}" for page in pages} <= globals().keys()
