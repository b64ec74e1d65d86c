from pathlib import Path

import pytest

from testbed.campaigns import model_table, write_campaign, write_model
from trtfleet import search
from trtfleet.cli.main import main
from trtfleet.records.campaign import load_campaign


@pytest.fixture
def no_ray(monkeypatch):
    monkeypatch.setattr("trtfleet.cluster.connect", lambda _: pytest.fail("Ray was started"))


def test_an_onnx_file_is_a_campaign_with_defaults(tmp_path):
    campaign = load_campaign(write_model(tmp_path))
    assert (campaign.name, campaign.models[0].name) == ("net", "net")
    assert campaign.space.precision == ["fp32", "fp16", "int8"]
    assert campaign.space.cuda_graph == (True,)
    assert campaign.runtime_specs() == []
    assert search.locate(campaign).folder == Path("runs/net")


@pytest.mark.parametrize(
    ("table", "budget"),
    [("", 40), ("sampler = 'grid'", None), ("minutes = 5", None), ("trials = 7\nminutes = 5", 7)],
)
def test_the_default_budget(tmp_path, table, budget):
    campaign = load_campaign(write_campaign(tmp_path, f"[search]\n{table}"))
    assert campaign.search.trial_budget() == budget


def test_a_runtime_replaces_only_the_keys_that_it_gives(tmp_path):
    tables = """
        [space]
        batch_size = [2, 4]
        [[runtimes]]
        backend = "tensorrt"
        python = "venv/bin/python"
        plugins = "/opt/libnms.so"
        [[runtimes]]
        backend = "torch"
        python = "python3.10"
        precision = "fp16"
    """
    campaign = load_campaign(write_campaign(tmp_path, tables))
    narrow = campaign.space_for("torch")
    assert (narrow.precision, narrow.batch_size) == (["fp16"], (2, 4))
    assert campaign.space_for("tensorrt") == campaign.space
    first, second = campaign.runtime_specs()
    assert (first.python, first.plugins) == (f"{tmp_path}/venv/bin/python", ("/opt/libnms.so",))
    assert second.python == "python3.10"
    inputs = {"net.onnx", "net.npz", "net-calibration.npz"}
    assert set(campaign.local_paths()) == {tmp_path / name for name in inputs}


def test_a_file_from_windows_reads_the_same(tmp_path):
    path = write_campaign(tmp_path, "[search]\ntrials = 3")
    clean = load_campaign(path)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert load_campaign(path) == clean


def test_a_name_cannot_lead_out_of_the_runs_folder(tmp_path):
    campaign = load_campaign(write_model(tmp_path), {"name": "../../etc"})
    assert search.locate(campaign).folder == Path("runs/etc")


@pytest.mark.parametrize(
    ("tables", "words"),
    [
        ("[serch]", ["sweep.toml", "unknown key serch", "'search'"]),
        ("[space]\nbatchsize = [1]", ["space.batchsize", "'batch_size'"]),
        ("[space]\nbatch_size = [0]", ["space.batch_size[0]", "greater than 0"]),
        ("[space]\nbatch_size = []", ["space.batch_size is empty", "at least one"]),
        ("[space]\nprecision = ['fp12']", ["space.precision[0]", "'fp16'"]),
        ("[space]\ndims = { batch = [1] }", ["space.dims", "batch_size"]),
        ("[space]\ndims = { seq = [8] }", ["dims.seq", "no model has"]),
        ("[search]\nrecommender = 'nowhere'", ["search.recommender", "nowhere"]),
        ("[[space]]\nbatch_size = 1", ["Write [space]"]),
        ("[search]\nminutes = true", ["search.minutes"]),
        ("[runtimes]\nbackend = 'torch'", ["[[runtimes]]"]),
        ("[[runtimes]]\nbackend = 'torch'\n" * 2, ["two runtimes are named 'torch'"]),
        ("[[runtimes]]\nbackend = 'torch'\nmodels = ['nett']", ["runtimes[0].models", "'net'"]),
        ("[[runtimes]]\nbackend = 'torch'\nplugins = ['a.so']", ["runtimes[0]", "plugins"]),
        (model_table(), ["two models are named 'net'"]),
        ("[[models]]\nsource = 'absent.onnx'", ["models[1].source", "does not exist"]),
        ("[[models]]\nname = 'b'\nsource = 'net.npz'", ["net.npz", "ONNX"]),
        ("[[quantization.rules]]\nname = 'frist'\nprecision = 'fp32'", ["frist", "first"]),
        ("[storage]\nresults = 's3://id:hunter2secret@bucket'", ["AWS_SECRET_ACCESS_KEY"]),
        ("[storage]\nstudies = 'mysql://me:hunter2secret@db'", ["storage.studies", "postgresql"]),
        ("[storage]\nstudies = 'postgresql://me:a@hunter2secret@db/x'", ["percent-encode"]),
        ("[space\n", ["sweep.toml", "not valid TOML", "line 5"]),
    ],
)
def test_bad_input_exits_2_before_ray_starts(tmp_path, out, capsys, no_ray, tables, words):
    assert main(["run", str(write_campaign(tmp_path, tables + "\n")), "--out", str(out)]) == 2
    message = capsys.readouterr().err
    assert [word for word in words if word not in message] == [], message
    assert "hunter2secret" not in message
    assert not (out / "results").exists()


@pytest.mark.parametrize(
    ("name", "content", "remedy"),
    [
        ("empty.toml", b"", "[[models]] table"),
        ("names.toml", b"models = ['net.onnx']", "[[models]] table"),
        ("weights.pt", b"\x80\x02", "neither a campaign's .toml file nor an .onnx model"),
    ],
)
def test_a_file_that_is_no_campaign_exits_2(tmp_path, capsys, no_ray, name, content, remedy):
    (tmp_path / name).write_bytes(content)
    assert main(["run", str(tmp_path / name)]) == 2
    assert remedy in capsys.readouterr().err


def test_a_named_model_is_a_campaign_too():
    campaign = load_campaign("timm:resnet18.a1_in1k")
    assert campaign.name == "resnet18.a1_in1k"
    assert str(campaign.models[0].source) == "timm:resnet18.a1_in1k"


def test_data_of_the_wrong_shape_exits_2_before_ray_starts(tmp_path, out, capsys, no_ray):
    import numpy as np

    np.savez(tmp_path / "wide.npz", x=np.zeros((8, 33), np.float32))
    arguments = [write_model(tmp_path), "--data", tmp_path / "wide.npz", "--out", out]
    assert main(["run", *map(str, arguments)]) == 2
    message = capsys.readouterr().err
    assert "wide.npz" in message and "33" in message
    assert not out.exists()
