import re
from collections import Counter
from pathlib import Path

import pytest
from rich.cells import cell_len

from trtfleet.cli.main import main
from trtfleet.cli.tables import Column, table_lines

STORE = str(Path(__file__).parents[1] / "results/store-v1")


def figures(text):
    return Counter(re.findall(r"\b\d+\.\d+\b", text))


@pytest.mark.parametrize("width", [50, 80, 120])
def test_a_table_fits_and_loses_no_figure(monkeypatch, capsys, width):
    command = ["recommend", STORE, "--method", "measured", "--max-latency-ms", "1000"]
    monkeypatch.delenv("COLUMNS", raising=False)
    assert main(command) == 0
    piped = capsys.readouterr()
    assert "max_latency_ms = 1000 (from the command line). Ranked by throughput." in piped.err
    monkeypatch.setenv("COLUMNS", str(width))
    assert main(command) == 0
    fitted = capsys.readouterr().out
    assert max(map(len, fitted.splitlines())) <= width < max(map(len, piped.out.splitlines()))
    assert figures(fitted).keys() == figures(piped.out).keys()


def test_what_all_rows_share_is_said_once_and_wide_characters_are_wrapped():
    columns = [
        Column("model", ["resnet50-of-our-own"] * 2),
        Column("latency_ms", ["1.5 (1.2 to 1.9)", "12.5"], is_numeric=True),
        Column("error", ["-", "模型" * 20]),
    ]
    lines = list(table_lines(columns, 50))
    assert lines[0] == "In every row: model resnet50-of-our-own"
    assert max(map(cell_len, lines)) <= 50 and "".join(lines).count("模") == 20
