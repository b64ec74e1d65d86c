import errno
import os
import subprocess
import sys
import threading

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.rows import HOSTILE, failed_row, kept_files, make_row, make_store
from trtfleet.cli.main import main
from trtfleet.records.columns import COLUMNS
from trtfleet.records.errors import InputError, TrtfleetError
from trtfleet.records.layers import Layer
from trtfleet.results import ResultStore, load_results, row_store


@pytest.fixture(params=["folder", "s3"])
def location(request, tmp_path):
    if request.param == "folder":
        return tmp_path / "out"
    return f"{request.getfixturevalue('s3_location')}/{tmp_path.name}"


def test_a_new_store_is_empty_and_creates_nothing(tmp_path):
    frame = ResultStore(tmp_path / "out").read()
    assert frame.empty and list(frame.columns) == list(COLUMNS)
    assert not (tmp_path / "out").exists()


def test_rows_come_back_as_written_with_null_for_unknown(location):
    first = make_row(energy_mj_per_sample=float("nan"), run_count=np.int64(7), cuda_graph=True)
    second = failed_row(device_type="A100", error="bad byte \udcff")
    ResultStore(location).append(first)
    ResultStore(location).append(second)
    failed, ok = ResultStore(location).rows()
    assert {name: ok[name] for name in first} == {**first, "energy_mj_per_sample": None}
    assert (failed["latency_ms"], failed["cuda_graph"], failed["schema_version"]) == (None, None, 1)
    assert failed["error"] == "bad byte \\udcff"
    assert load_results(location)["run_count"].dtype == "Int64"


def test_a_mistyped_column_is_refused_and_nothing_is_stored(tmp_path):
    with pytest.raises(ValueError, match="latency_ms"):
        ResultStore(tmp_path).extend([make_row(), make_row(latncy_ms=1.0)])
    assert ResultStore(tmp_path).rows() == []


def test_segments_fill_up_in_order(location, monkeypatch):
    monkeypatch.setattr(row_store, "SEGMENT_ROWS", 4)
    rows = [make_row() for _ in range(11)]
    store = make_store(location, rows[:3])
    store.extend(rows[3:10])
    store.append(rows[10])
    table = store.read_table(["trial_id", "__filename"]).to_pandas()
    assert list(table["trial_id"]) == [row["trial_id"] for row in rows]
    assert list(table["__filename"].value_counts(sort=False)) == [4, 4, 3]


def test_pandas_reads_the_folder_alone_while_threads_write(tmp_path):
    store = make_store(tmp_path, [make_row()])

    def write(device_type):
        for _ in range(15):
            store.append(make_row(device_type=device_type))

    writers = [threading.Thread(target=write, args=[name]) for name in ("T4", "T4", "A100")]
    for writer in writers:
        writer.start()
    counts = []
    while any(writer.is_alive() for writer in writers):
        counts.append(len(pd.read_parquet(tmp_path / "results")))
    frame = pd.read_parquet(tmp_path / "results")
    assert counts == sorted(counts)
    assert frame["device_type"].value_counts().to_dict() == {"T4": 31, "A100": 15}
    assert frame["trial_id"].is_unique and set(frame.columns) == set(COLUMNS)


def test_columns_that_an_older_release_lacked_are_null_and_appear_after_a_write(tmp_path):
    make_store(tmp_path, [make_row()])
    for path in (tmp_path / "results").rglob("*.parquet"):
        pq.write_table(pq.ParquetFile(path).read().drop_columns("power_w"), path)
    assert ResultStore(tmp_path).rows()[0]["power_w"] is None
    ResultStore(tmp_path).append(make_row(power_w=70.0))
    assert pd.read_parquet(tmp_path / "results")["power_w"].max() == 70


def test_a_newer_format_is_refused(tmp_path, capsys):
    make_store(tmp_path, [make_row()])
    schema = pa.schema([("trial_id", pa.string())], {"trtfleet_schema_version": "2"})
    pq.write_table(schema.empty_table(), tmp_path / "results/0-schema.parquet")
    assert main(["results", str(tmp_path)]) == 2
    assert "version 2, from a newer trtfleet" in capsys.readouterr().err
    with pytest.raises(InputError, match="Upgrade"):
        ResultStore(tmp_path)


def test_a_damaged_segment_is_named_and_a_crashed_writers_draft_is_ignored(tmp_path):
    make_store(tmp_path, [make_row()])
    (tmp_path / "results/device_type=T4/.half.parquet.1234").write_bytes(b"PAR1")
    assert len(load_results(tmp_path)) == len(pd.read_parquet(tmp_path / "results")) == 1
    (tmp_path / "results/device_type=T4/cut.parquet").write_bytes(b"PAR1")
    with pytest.raises(InputError, match=r"cut\.parquet is damaged"):
        load_results(tmp_path)


def test_hostile_names_stay_inside_the_store(tmp_path):
    store = make_store(tmp_path / "a/out", [make_row(device_type="../../x", model=HOSTILE)])
    for trial_id in ("../../../y", ".."):
        store.write_layers(trial_id, [Layer("conv")], {})
        store.put_engine(trial_id, *kept_files(tmp_path / "made"))
    assert store.engine_trials() == store.layer_trials() == {"../../../y", ".."}
    store.delete_engine("..")
    assert (store.rows()[0]["device_type"], store.rows()[0]["model"]) == ("../../x", HOSTILE)
    assert sorted(os.listdir(tmp_path)) == ["a", "made"] and os.listdir(tmp_path / "a") == ["out"]


def test_layers_and_json_come_back(location):
    store, layers = ResultStore(location), [Layer("a + b", onnx_nodes=("a", "b"), time_ms=0.5)]
    assert store.read_json("campaign.json") is None and store.read_layers("t") is None
    store.write_json("campaign.json", {"name": "x"})
    store.write_layers("t", layers, {"a": np.float32(0.25)})
    assert store.read_json("campaign.json") == {"name": "x"}
    assert (store.read_layers("t"), store.read_sensitivity("t")) == (layers, {"a": 0.25})


def test_engines_share_a_graph_until_the_last_is_deleted(location, tmp_path):
    store = ResultStore(location)
    for trial_id in ("a", "b"):
        store.put_engine(trial_id, *kept_files(tmp_path / "made", trial_id.encode()))
    graph = f"graphs/{store.engine_contents('a')['graph']}/plan.json"
    store.delete_engine("a")
    fetched = ResultStore(location).fetch_engine("b", tmp_path / "fetched")
    assert (fetched / "engine.plan").read_bytes() == b"b" and (fetched / "model.onnx").exists()
    assert store.engine_trials() == {"b"} and store.read_json(graph) == {}
    store.delete_engine("b")
    assert store.engine_trials() == set() and store.read_json(graph) is None


def test_a_full_disk_is_a_clear_error_and_the_store_carries_on(tmp_path, monkeypatch):
    rows = [make_row() for _ in range(3)]
    store = make_store(tmp_path / "out", rows[:1])
    files = kept_files(tmp_path / "made")

    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as full:
        full.setattr(os, "fsync", no_space)
        for write in (lambda: store.append(rows[1]), lambda: store.put_engine("t", *files)):
            with pytest.raises(TrtfleetError, match=r"No space left.*intact"):
                write()
    assert len([path for path in (tmp_path / "out").rglob("*") if path.is_file()]) == 2
    store.extend(rows[1:])
    assert list(store.read()["trial_id"]) == [row["trial_id"] for row in rows]


def test_a_write_that_the_kernel_cuts_short_loses_no_earlier_row(tmp_path):
    script = f"""
import os, resource
from tests.support.rows import failed_row, make_store
store = make_store({str(tmp_path)!r}, [failed_row()])
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
store.append(failed_row(error=os.urandom(200_000).hex()))
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "The disk is full" in ended.stderr
    assert list(pd.read_parquet(tmp_path / "results")["error"]) == ["no kernel"]


def test_secrets_in_a_message_never_reach_the_store(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "a-long-token")
    text = "postgresql://me:p@ss@db/x refused a-long-token"
    store = make_store(tmp_path, [failed_row(error=text)])
    store.write_json("campaign.json", {"note": text})
    clean = "postgresql://me:***@db/x refused ***"
    assert store.rows()[0]["error"] == store.read_json("campaign.json")["note"] == clean


@pytest.mark.parametrize(
    "url", ["s3://me:hunter2@bucket/x", "s3://bucket/x?secret_key=hunter2", "ftp://me:hunter2@x/y"]
)
def test_an_address_with_a_secret_is_refused_without_repeating_it(url, monkeypatch, capsys):
    monkeypatch.setattr("pyarrow.fs.S3FileSystem", None)  # It must not come to connecting.
    monkeypatch.setattr("pyarrow.fs.resolve_s3_region", None)
    assert main(["results", url]) == 2
    assert "hunter2" not in capsys.readouterr().err


def test_a_wrong_s3_key_is_a_clear_error(s3_location, monkeypatch, capsys):
    make_store(f"{s3_location}/guarded", [make_row()])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "the-wrong-secret")
    assert main(["results", f"{s3_location}/guarded"]) != 0
    message = capsys.readouterr().err
    assert "AWS_SECRET_ACCESS_KEY" in message and "the-wrong-secret" not in message


def test_a_campaigns_folder_leads_to_its_results_on_s3(s3_location, tmp_path):
    url, row = f"{s3_location}/pointed", make_row()
    make_store(url, [row])
    (tmp_path / "campaign.json").write_text(f'{{"results_location": "{url}"}}')
    assert list(load_results(tmp_path)["trial_id"]) == [row["trial_id"]]
    assert main(["report", str(tmp_path)]) == 0
    report = (tmp_path / "report.html").read_text()
    assert row["trial_id"] in report and os.environ["AWS_SECRET_ACCESS_KEY"] not in report
