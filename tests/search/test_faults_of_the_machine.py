"""A fault of the machine ends the run with its cause, and costs no configuration its row."""

import os
import shutil
import signal
import threading
from pathlib import Path

import pytest

from testbed.campaigns import write_campaign
from testbed.scripted import station
from trtfleet import cluster, quantize, results, run, search
from trtfleet.actors.builds import WaitingEngines
from trtfleet.cli.main import main
from trtfleet.cluster.jobs.head_inputs import missing_chunks
from trtfleet.cluster.rewrite_host import measurements_used
from trtfleet.cluster.scratch import temporary_folder
from trtfleet.records import cache_limit
from trtfleet.records.errors import InputError, MachineError, TrialError
from trtfleet.records.interrupts import Terminated

GRID = "[space]\nprecision = ['fp32', 'int8']\nbatch_size = [1, 2]\n[search]\nconfirm = 0\n"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTFLEET_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        RuntimeError("std::bad_alloc"),
        TrialError("out_of_memory", "The driver's node is full."),
        TrialError("crashed", "The process that ran rewrite died."),
    ],
)
def test_a_rewrite_that_runs_out_of_memory_is_tried_by_the_next_run(sweep, monkeypatch, error):
    def on_cpu(function, workload, recipe, *rest, is_brief):
        if recipe.precision == "int8":
            raise error
        return quantize.rewrite(workload, recipe, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(cluster, "on_cpu", on_cpu)
        with pytest.raises(MachineError, match=r"Could not rewrite .*int8.* out of memory"):
            sweep(GRID)
    assert list(sweep(GRID).status) == ["ok"] * 4


@pytest.mark.parametrize("part", ["*", "graphs/*/model.onnx", "evaluations/*/input-0.npy"])
@pytest.mark.parametrize("status", ["ok", "build_failed"])
def test_a_cache_deleted_in_mid_run_is_made_again(fleet, sweep, cache, out, part, status):
    deleted = threading.Event()

    def delete(call):
        if len(fleet.calls) == 4:
            call.columns["status"] = status
            for path in list(cache.glob(part)):
                shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
            deleted.set()

    fleet.script = delete
    with pytest.raises(MachineError, match="was deleted or damaged"):
        sweep(GRID)
    assert deleted.wait(60)  # The driver may notice while the card's thread is still at it.
    fleet.script = lambda call: None
    assert list(sweep(GRID).status) == ["ok"] * 4
    store = results.open_store(out)
    assert all(
        "model.onnx" in store.engine_contents(it)["graph_files"] for it in store.engine_trials()
    )


@pytest.mark.parametrize("command", [search.run, search.plan])
def test_a_cache_deleted_while_graphs_are_checked_is_not_blamed_on_the_model(
    fleet, tmp_path, cache, out, monkeypatch, command
):
    check = quantize.check

    def delete_and_check(*arguments):
        shutil.rmtree(cache / "graphs")
        check(*arguments)

    monkeypatch.setattr(quantize, "check", delete_and_check)
    with pytest.raises(MachineError, match="was deleted or damaged"):
        command(write_campaign(tmp_path, GRID), out)


def _use_temporary_folder():
    with temporary_folder():
        pass


@pytest.mark.parametrize(
    ("kind", "tidy"),
    [
        ("graphs", _use_temporary_folder),
        ("graphs", cache_limit.clear),
        ("stamps", cache_limit.usage),
        ("leases", cache_limit.usage),
        ("builds", lambda: WaitingEngines(station().device)),
        ("statistics", lambda: measurements_used(0)),
        ("chunks", lambda: missing_chunks([])),
    ],
)
def test_tidying_passes_over_a_folder_that_is_deleted_as_it_is_listed(
    cache, monkeypatch, kind, tidy
):
    (cache / kind).mkdir(parents=True)
    scandir = os.scandir

    def delete_and_list(path):
        if not isinstance(path, int) and Path(path) == cache / kind:
            os.rmdir(path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", delete_and_list)
    tidy()
    assert not (cache / kind).exists()


@pytest.mark.parametrize("content", [b"", b"[]", b"\xff{"])
def test_a_cache_in_which_every_file_is_damaged_heals(sweep, cache, out, content):
    sweep(GRID)
    shutil.rmtree(out)
    for path in cache.rglob("*"):
        if path.is_file():
            path.write_bytes(content)
    assert list(sweep(GRID).status) == ["ok"] * 4


@pytest.mark.parametrize("below", ["", "deeper"])
def test_a_cache_that_cannot_be_written_is_named(tmp_path, cache, monkeypatch, capsys, below):
    cache.touch()
    monkeypatch.setenv("TRTFLEET_CACHE", str(cache / below))
    assert main(["run", str(write_campaign(tmp_path)), "--out", str(tmp_path / "out")]) == 1
    assert f"cannot use its cache {cache / below}: Not a directory" in capsys.readouterr().err


@pytest.mark.parametrize("content", ["", "[]", "{}", "null", '{"engine_hash": 1}'])
def test_a_damaged_record_of_an_engine_is_named(tmp_path, content):
    (tmp_path / "engines/a").mkdir(parents=True)
    (tmp_path / "engines/a/contents.json").write_text(content)
    with pytest.raises(InputError, match=r"a/contents\.json is damaged"):
        results.ResultStore(tmp_path).engine_contents("a")


def test_nodes_that_keep_losing_their_files_cost_no_row(fleet, sweep, out):
    def lose(_):
        raise cluster.SlotLost("It lost its cache.") from MachineError()

    fleet.script = lose
    with pytest.raises(MachineError, match="lost its cache"):
        sweep(GRID)
    assert results.open_store(out).read().empty


def test_sigterm_waits_until_a_finished_trial_is_stored(fleet, tmp_path, out, monkeypatch):
    put_engine = results.ResultStore.put_engine

    def terminated(*arguments):
        assert callable(signal.getsignal(signal.SIGTERM))
        signal.raise_signal(signal.SIGTERM)
        put_engine(*arguments)

    monkeypatch.setattr(results.ResultStore, "put_engine", terminated)
    campaign = write_campaign(tmp_path, GRID)
    earlier = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        with pytest.raises(Terminated):
            run(campaign, out)
        assert not results.load_results(out).empty
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL

        received = []
        signal.signal(signal.SIGTERM, lambda *_: received.append(True))
        assert len(run(campaign, out.with_name("other"))) == 4 and received
    finally:
        signal.signal(signal.SIGTERM, earlier)
