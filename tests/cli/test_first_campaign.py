"""From a model to a campaign: `init`, the flags of `run`, the schema and the shell."""

import argparse
import json
import shutil
import subprocess
import tomllib
from pathlib import Path

import jsonschema
import pytest

from testbed.campaigns import write_model
from testbed.scripted import ScriptedFleet
from trtfleet import results
from trtfleet.cli.campaign_flags import overrides_from
from trtfleet.cli.main import COMMANDS, build_parser, main
from trtfleet.records.campaign import load_campaign
from trtfleet.records.campaign_schema import campaign_schema
from trtfleet.search.first_campaign import _relative

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def checker():
    jsonschema.Draft7Validator.check_schema(schema := campaign_schema())
    return jsonschema.Draft7Validator(schema)


def test_init_writes_a_campaign_that_runs_after_its_folder_has_moved(folder, monkeypatch, checker):
    (folder / "a").mkdir()
    write_model(folder / "a", 'ne"t é')
    given = ['a/ne"t é.onnx', "--data", 'a/ne"t é.npz', "--out", "a/plans/first.toml"]
    assert main(["init", *given, "--trials", "2"]) == 0
    file = (folder / "a").rename(folder / "b") / "plans/first.toml"
    text = file.read_text()
    checker.validate(tomllib.loads(text))
    assert "top1 is" in text and "on 48 samples" in text and len(text.splitlines()) < 30
    assert load_campaign(file).targets.max_accuracy_drop == 0.01
    fleet = ScriptedFleet(monkeypatch, folder)
    assert main(["run", str(file), "--out", "out", "--max-latency-ms", "1e-3"]) == 1
    assert len(fleet.calls) == 2
    targets = results.campaign_targets("out")
    assert (targets.max_accuracy_drop, targets.max_latency_ms) == (0.01, 0.001)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["net.onnx", "--out", "net.npz"], "exists already"),
        (["net.onnx", "--out", "new.onnx"], "Give --out a .toml file"),
        (["nett.onnx"], "Did you mean 'net.onnx'"),
        (["net.npz"], "is not a model"),
        (["net.onnx", "--limit", "5"], "--data"),
        (["net.onnx", "--baseline", "net.onnx"], "is not a TensorRT engine"),
    ],
)
def test_init_refuses_bad_input_and_writes_nothing(folder, capsys, words, said):
    before = {it: it.read_bytes() for it in folder.iterdir()}
    assert main(["init", *words]) == 2 and said in capsys.readouterr().err
    assert {it: it.read_bytes() for it in folder.iterdir()} == before


def test_init_keeps_a_file_that_appears_while_it_works(folder):
    (folder / "slow.py").write_text(
        "import pathlib, numpy\n"
        "def data():\n"
        "    pathlib.Path('campaign.toml').write_text('mine')\n"
        "    return dict(numpy.load('net.npz'))"
    )
    assert main(["init", "net.onnx", "--data", "slow.py:data"]) == 2
    assert (folder / "campaign.toml").read_text() == "mine"


def test_init_takes_no_tensor_for_a_path():
    table = {"source": "/app/net.onnx", "output": "/head/Gemm_output_0"}
    assert _relative(table, Path("/app")) == table | {"source": "net.onnx"}


def test_a_flag_replaces_only_its_own_key_and_starts_from_the_current_folder(folder):
    file = folder / "plans/c.toml"
    file.parent.mkdir()
    file.write_text(
        "[[models]]\nsource = '../net.onnx'\nevaluation = '../net.npz'\n"
        "images = { mean = 0.1, std = 0.2 }\ndims = { a = 1 }"
    )
    (folder / "mine.py").touch()
    flags = "--limit 7 --mean 0.5,0.4 --crop 8 --dim b=2 --metric mine:score --device T4"
    arguments = build_parser("run").parse_args(["run", str(file), *flags.split()])
    campaign = load_campaign(file, overrides_from(arguments, file))
    (model,) = campaign.models
    assert (model.evaluation.path.resolve(), model.evaluation.limit) == (folder / "net.npz", 7)
    assert (model.images.mean, model.images.std, model.images.crop) == ((0.5, 0.4), (0.2,), (8, 8))
    assert model.dims == {"a": 1, "b": 2} and model.metric == f"{folder}/mine.py:score"
    assert campaign.hardware.devices == ("T4",)


def test_the_schema_takes_every_example_and_short_form_and_finds_mistakes(checker, folder):
    examples = [tomllib.loads(it.read_text()) for it in EXAMPLES.rglob("*.toml")]
    campaigns = [it for it in examples if "models" in it]
    assert len(campaigns) > 10 and all(map(checker.is_valid, campaigns))
    model = "[[models]]\nsource = 'net.onnx'\n"
    right = [
        "evaluation = 'net.npz'\nclasses = 'net.npz'\nimages = { crop = 8, resize = [4, 4] }",
        "baseline = { T4 = 'net.npz' }\n[space]\nprecision = 'fp16'\ndims = { sequence = 8 }",
        "[search]\nconfirm = false\nobjectives = 'latency'\n[hardware]\ndevices = 'T4'",
        "[[runtimes]]\nbackend = 'tensorrt'\nplugins = 'a.so'\nbatch_size = 4",
        "[serving]\nrate_per_s = 1\nmax_p99_ms = 5\nlengths = { 32 = 1 }",
    ]
    for tables in right:
        (folder / "c.toml").write_text(model + tables)
        load_campaign("c.toml")
        checker.validate(tomllib.loads(model + tables))
    wrong = ["sauce = 1", "folder = '.'", "[space]\nprecision = 'fp61'", "[search]\ntrials = 0"]
    assert not any(checker.is_valid(tomllib.loads(model + it)) for it in wrong)
    assert '"null"' not in json.dumps(checker.schema)


@pytest.mark.skipif(not shutil.which("bash"), reason="there is no bash")
def test_bash_completes_commands_flags_choices_and_files(capsys):
    assert main(["completion", "bash"]) == 0
    script = capsys.readouterr().out

    def completed(line):
        words = f"COMP_WORDS=(trtfleet {line}); COMP_CWORD={len(line.split())}"
        text = f'{script}\n{words}; _shtab_trtfleet; echo "${{COMPREPLY[@]}}"'
        return subprocess.run(["bash"], input=text, text=True, capture_output=True).stdout.split()

    assert completed("capa") == ["capacity"]
    assert completed("run net.onnx --verb") == ["--verbose"]
    assert completed("results --format j") == ["json"]
    assert completed("init net.o") == ["net.onnx"]
    assert completed("run --data net.n") == ["net.npz"]


def test_every_flag_has_help():
    def unexplained(parser):
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                yield from (it for inner in action.choices.values() for it in unexplained(inner))
            elif not action.help:
                yield parser.prog, action.dest
        parser.format_help()

    assert not list(unexplained(build_parser(*COMMANDS)))
