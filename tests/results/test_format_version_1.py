"""store-v1 is what release 0.1.0 wrote: a CPU campaign of a tiny model, and one imported row.

Every later release must open it, so it is never written again. A new format gets a new folder.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

import trtfleet
from tests.support.rows import make_row
from trtfleet.cli.main import main
from trtfleet.results import ResultStore, campaign_targets, picks
from trtfleet.results.schema import SCHEMA

FIXTURE = Path(__file__).with_name("store-v1")
SEARCHED, CONFIRMED, IMPORTED = "9414fa1588fd", "076029fbda18", "1569b4718faeff79"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FIXTURE, tmp_path / "store")


def test_every_column_keeps_its_name_and_type():
    for field in pq.read_schema(FIXTURE / "results/0-schema.parquet"):
        assert SCHEMA.field(field.name).type == field.type


def test_the_rows_and_targets_are_read(folder):
    rows = trtfleet.load_results(folder)
    assert rows["purpose"].value_counts().to_dict() == {"search": 5, "confirm": 1}
    confirmed = rows.set_index("trial_id").loc[CONFIRMED]
    assert confirmed["latency_ms"] == pytest.approx(0.01039, abs=5e-6)
    assert (confirmed["device_type"], confirmed["accuracy"]) == ("CPU", 0.9)
    targets = campaign_targets(folder)
    assert targets.max_accuracy_drop == 0.05
    assert list(picks(rows, targets)["trial_id"]) == [CONFIRMED]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["results", "--front"], IMPORTED),
        (["explain", SEARCHED], "scores"),
        (["recommend", "--method", "measured", "--format", "csv"], CONFIRMED),
    ],
)
def test_the_commands_take_it(folder, capsys, command, words):
    assert main([command[0], str(folder), *command[1:]]) == 0
    assert words in capsys.readouterr().out


def test_its_report_has_the_pick_the_layers_and_the_use_of_time(folder):
    assert main(["report", str(folder)]) == 0
    page = (folder / "report.html").read_text()
    assert f'data-trial="{CONFIRMED}"' in page and '"name":"scores"' in page
    assert "<td>28.1 s</td><td>CPU on vm</td><td>0 s</td><td>0.206 s</td>" in page


def test_its_engine_is_exported_and_runs(folder, tmp_path):
    to = tmp_path / "ship"
    assert main(["export", str(folder), "--to", str(to)]) == 0
    assert json.loads((to / "manifest.json").read_text())["row"]["trial_id"] == CONFIRMED
    script = [sys.executable, to / "run.py", "--seconds", "0.01"]
    assert "runs at batch 8" in subprocess.check_output(script, text=True)


def test_rows_can_be_added_to_it(folder):
    ResultStore(folder).append(make_row())
    assert len(trtfleet.load_results(folder)) == len(pd.read_parquet(folder / "results")) == 7
