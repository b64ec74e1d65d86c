"""`trtfleet doctor` on this machine. The contract's cases have tests of their own."""

import json
import os
import tempfile
from dataclasses import replace

import pynvml
import pytest

from testbed.standins import STANDIN_PYTHON, inject_fault
from trtfleet.actors.doctor import contract, examination, examine, installation
from trtfleet.actors.runner import DeviceRunner
from trtfleet.cli.main import main


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def doctor(capsys, *words):
    status = main(["doctor", "--format", "json", *map(str, words)])
    printed = capsys.readouterr()
    assert printed.err == ""
    return status, json.loads(printed.out)


def test_it_times_an_engine_gives_remedies_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TRTFLEET_CACHE", str(tmp_path / "cache"))
    findings = {finding.check: finding for finding in examine()}
    assert {"driver", "software", "tensorrt", "pycuda"} <= set(findings)
    assert findings["onnxruntime"].status == "ok"
    assert "built, ran and timed an engine" in findings["onnxruntime"].detail
    assert all(finding.remedy for finding in findings.values() if finding.status != "ok")
    assert (list(tmp_path.iterdir()), os.environ["TRTFLEET_CACHE"]) == ([], str(tmp_path / "cache"))


def test_it_gives_no_advice_about_its_own_test_models(monkeypatch, caplog):
    case = contract.an_output_whose_shape_depends_on_the_data
    monkeypatch.setattr(examination, "CASES", {case: contract.CASES[case]})
    assert [it.status for it in examine(full=True) if it.check == "onnxruntime"] == ["ok"] * 2
    assert not caplog.text


def test_a_runtime_that_starts_and_cannot_build_is_broken(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("STANDIN_FAULTS", str(tmp_path))
    inject_fault(tmp_path, "abort")
    status, findings = doctor(capsys, "--runtime", f"onnxruntime={STANDIN_PYTHON}")
    assert (status, findings[-1]["status"]) == (1, "broken")
    assert "Assertion failed in the stand-in builder" in findings[-1]["detail"]


def test_the_full_check_goes_on_after_a_broken_case_and_writes_its_report(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("HF_TOKEN", secret := "hf_0123456789")
    run = DeviceRunner.run

    def overlooks_wrong_outputs(runner, request):
        result = run(runner, request)
        assert not json.loads(report.read_text())["is_complete"]
        if result.columns["status"] == "wrong_output":
            return replace(result, columns={**result.columns, "status": "ok", "error": secret})
        return result

    cases = (
        contract.an_engine_that_computes_something_else_is_wrong_output,
        contract.tensorrts_own_calibrator,
        contract.power_and_energy_are_plausible,
        contract.a_missing_operator_is_named,
    )
    monkeypatch.setattr(examination, "CASES", {it: contract.CASES[it] for it in cases})
    monkeypatch.setattr(DeviceRunner, "run", overlooks_wrong_outputs)
    report = tmp_path / "report.json"
    status, findings = doctor(capsys, "--full", "--runtime", "onnxruntime", "--out", report)
    statuses = [it["status"] for it in findings if it["check"] == "onnxruntime"]
    assert (status, statuses) == (1, ["ok", "broken", "missing", "ok"])
    written = json.loads(report.read_text())
    assert written["is_complete"] and len(written["findings"]) == len(findings)
    assert (
        "expected the status wrong_output, and found ok: ***" in written["findings"][-3]["detail"]
    )


def test_a_mismatch_is_found_through_nvml_and_is_the_remedy_of_what_fails(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    answers = {
        "Init": None,
        "SystemGetDriverVersion": "535.54",
        "SystemGetCudaDriverVersion": 12020,
    }
    answers |= {"DeviceGetCount": 1, "DeviceGetHandleByIndex": None}
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", lambda *_, answer=answer: answer)
    monkeypatch.setattr(installation, "_sensors", lambda _: [])
    monkeypatch.setattr(installation, "installed_packages", lambda _: {"tensorrt_cu13": "11.4"})
    findings = {it.check: it for it in examine([examination.RuntimeSpec("tensorrt", "tensorrt")])}
    assert (findings["CUDA"].status, findings["tensorrt"].status) == ("broken", "broken")
    assert findings["CUDA"].remedy == findings["tensorrt"].remedy
    assert "'tensorrt-cu12>=" in findings["CUDA"].remedy


def test_a_gpu_without_a_working_driver_is_broken(monkeypatch):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    assert installation.examine_driver().findings[0].status == "missing"
    monkeypatch.setattr(installation, "sign_of_gpu", lambda _: "/dev/nvidia0")
    assert installation.examine_driver().findings[0].status == "broken"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--runtime", "trt"], "Use tensorrt, tensorrt-rtx"),
        (["--runtime", "tensorrt="], "names no interpreter"),
        (["--out", "/no/such/folder/report.json"], "Change --out"),
    ],
)
def test_bad_input_is_refused_before_any_check(capsys, words, said):
    assert main(["doctor", *words]) == 2
    printed = capsys.readouterr()
    assert said in printed.err and printed.out == ""
