import csv
import io
import json

import pytest

from tests.support.rows import HOSTILE, failed_row, make_row, make_store
from trtfleet.cli.main import main
from trtfleet.records.columns import COLUMNS


@pytest.fixture
def results(tmp_path, capsys):
    rows = [
        make_row("fp32", latency_ms=3.0),
        make_row("int8", options={"calibrator": "max", "sparsity": True}, accuracy=0.85),
        make_row("fp16", latency_ms=1.23456789, accuracy_drop=-0.001),
        failed_row(device_type="A100-SXM-40GB", model=HOSTILE, error=f"@{HOSTILE}\nline two"),
    ]
    make_store(tmp_path, rows)

    def run(*options, status=0):
        assert main(["results", str(tmp_path), *options]) == status
        printed = capsys.readouterr()
        return printed.err if status == 2 else printed.out

    return run


def test_json_has_every_column_with_its_own_type(results):
    failed, *_, last = json.loads(results("--format", "json"))
    assert list(last) == list(COLUMNS)
    assert (last["latency_ms"], last["batch_size"], last["power_w"]) == (1.23456789, 8, None)
    assert failed["model"] == HOSTILE and last["started_at"].endswith("+00:00")


def test_csv_disarms_formulas_and_leaves_numbers_alone(results):
    text = results("--format", "csv")
    failed, *_, last = csv.DictReader(io.StringIO(text))
    assert failed["model"].startswith("'=1+1") and failed["error"].startswith("'@")
    assert (last["accuracy_drop"], last["batch_size"], last["power_w"]) == ("-0.001", "8", "")
    assert "\x1b" not in text


def test_the_table_has_one_line_a_row_and_cannot_steer_the_terminal(results):
    header, *lines = results().splitlines()
    assert len(lines) == 4 and "\x1b" not in "".join(lines)
    assert "build_failed" in lines[0] and "sparsity" in lines[2] and "1.235" in lines[3]
    assert "energy" not in header


@pytest.mark.parametrize(
    ("options", "precisions"),
    [
        (["--front"], ["int8", "fp16"]),
        (["--front", "--objectives", "latency"], ["int8"]),
        (["--front", "--min-accuracy", "0.88", "--device", "Tesla t4"], ["fp16"]),
        (["--max-latency-ms", "2"], ["int8", "fp16"]),
        (["--device", "a100"], ["fp16"]),
    ],
)
def test_options_choose_rows(results, options, precisions):
    printed = json.loads(results(*options, "--format", "json", "--columns", "precision"))
    assert printed == [{"precision": precision} for precision in precisions]


def test_an_empty_front_exits_1(results):
    assert json.loads(results("--front", "--min-accuracy", "1", "--format", "json", status=1)) == []
    results("--front", "--device", "A100", status=1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--device", "H100"], "A100-SXM-40GB, T4"),
        (["--model", "nett"], "'net'"),
        (["--columns", "latency"], "'latency_ms'"),
        (["--front", "--objectives", "speed"], "throughput"),
        (["--min-accuracy", "75"], "min_accuracy"),
    ],
)
def test_bad_options_name_the_remedy(results, options, words):
    assert words in results(*options, status=2)


def test_a_wrong_folder_is_bad_input(tmp_path, capsys):
    (tmp_path / "file").touch()
    for name, words in {"none": "does not exist", "file": "is a file", "": "no results"}.items():
        assert main(["results", str(tmp_path / name)]) == 2
        assert words in capsys.readouterr().err
