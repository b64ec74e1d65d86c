"""The doctor's checks of one machine, in their order."""

from __future__ import annotations

import importlib.util
import logging
import sys
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from trtfleet.actors.doctor import installation
from trtfleet.actors.doctor.contract import CASES, Case, tiny_engine
from trtfleet.actors.doctor.findings import Finding
from trtfleet.actors.doctor.subject import CannotCheck, Subject, Unmet, environment
from trtfleet.actors.supervisor import Worker
from trtfleet.engines.cuda_packages import install_command
from trtfleet.records.capabilities import BACKENDS, default_backends
from trtfleet.records.errors import TrtfleetError
from trtfleet.records.runtimes import RuntimeSpec

_BINDING_MODULES = {"cuda-bindings": "cuda.bindings", "pycuda": "pycuda"}
_REPORT_IT = "Report it, with the file that `trtfleet doctor --full --out FILE` writes."
_CudaVersion = tuple[int, int] | None


def findings(
    runtimes: Sequence[RuntimeSpec], full: bool, use_gpu: bool | None
) -> Iterator[Finding]:
    cuda_version, of_driver = installation.examine_driver()
    yield from of_driver
    remedies = {}  # By interpreter, where its packages do not suit the driver.
    others = (it.python for it in runtimes if BACKENDS[it.backend].needs_gpu)
    for python in dict.fromkeys([None, *others]):
        packages = installation.installed_packages(python)
        yield installation.software(python, packages)
        if cuda_version:
            yield (cuda := installation.cuda_finding(cuda_version, packages, python))
            remedies[python] = cuda.remedy
    use_gpu = cuda_version is not None if use_gpu is None else use_gpu
    for name in _BINDING_MODULES:
        yield _binding(name, cuda_version, use_gpu, remedies.get(None))

    chosen = [(it, use_gpu) for it in runtimes]
    if not runtimes:
        for backend in default_backends(on_gpu=True):
            if not _is_installed(str(BACKENDS[backend].library)):
                remedy = _install_command(RuntimeSpec(backend, backend), cuda_version)
                yield Finding(backend, "missing", "not installed", remedy)
            elif use_gpu:
                chosen.append((RuntimeSpec(backend, backend), True))
            else:
                yield Finding(backend, "ok", "installed; no GPU to try it on")
        if use_gpu and not chosen:
            remedy = _install_command(RuntimeSpec("tensorrt", "tensorrt"), cuda_version)
            yield Finding("GPU runtime", "broken", "there is a GPU, but no TensorRT", remedy)
        chosen += [(RuntimeSpec(it, it), False) for it in default_backends(on_gpu=False)]
    for spec, on_gpu in chosen:
        if BACKENDS[spec.backend].needs_gpu and not on_gpu:
            remedy = "Mend the driver first; on a cluster, check that `ray status` counts the GPU."
        else:
            anew = f"Install it anew: {_install_command(spec, cuda_version)}"
            remedy = (remedies.get(spec.python) if on_gpu else None) or anew
        yield from _runtime(spec, on_gpu, full, remedy)


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def _install_command(spec: RuntimeSpec, cuda_version: _CudaVersion) -> str:
    if cuda_version and BACKENDS[spec.backend].library:
        return install_command(cuda_version[0], [spec.backend], spec.python or sys.executable)
    return BACKENDS[spec.backend].install_command


def _binding(name: str, cuda_version: _CudaVersion, use_gpu: bool, remedy: str | None) -> Finding:
    if not _is_installed(_BINDING_MODULES[name]):
        if name == "pycuda":
            remedy = (
                "Optional: pip install pycuda, which needs nvcc and a C++ compiler on the PATH."
            )
        else:
            command = install_command(cuda_version[0]) if cuda_version else f"pip install {name}"
            remedy = f"Without it there are no CUDA graphs: {command}"
        return Finding(name, "missing", "not installed", remedy)
    if not (cuda_version and use_gpu):
        return Finding(name, "ok", "installed; no GPU to try it on")
    try:
        with closing(Worker(RuntimeSpec(name, "tensorrt", cuda_binding=name), True)) as worker:
            return Finding(name, "ok", f"opens and times {worker.identify_device().name}")
    except TrtfleetError as error:
        remedy = remedy if name == "cuda-bindings" else None
        remedy = remedy or f"Install a {name} that suits the driver's CUDA, or uninstall it."
        return Finding(name, "broken", str(error), remedy)


def _runtime(spec: RuntimeSpec, use_gpu: bool, full: bool, remedy: str) -> Iterator[Finding]:
    with _scratch() as folder, closing(Subject(spec, use_gpu, folder)) as subject:
        try:
            device, version = subject.device, subject.runtime.version
        except TrtfleetError as error:
            yield Finding(spec.name, "broken", str(error), remedy)
            return
        where = f"{version} on {device.name} ({device.uuid})"
        yield _outcome(spec.name, where, tiny_engine, subject)
        for case, applies in CASES.items() if full else ():
            if applies(spec.backend):
                where = f"{case.__name__.replace('_', ' ')} ({device.uuid})"
                yield _outcome(spec.name, where, case, subject)


@contextmanager
def _scratch() -> Iterator[Path]:
    """With a cache of its own, no earlier build stands for the doctor's, and none of them stays."""
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="trtfleet-doctor-"))
        stack.enter_context(environment(TRTFLEET_CACHE=f"{folder}/cache", TRTFLEET_CPU_ONLY="1"))
        # Each trial leaves its engine in a temporary folder, for a driver to take.
        stack.callback(setattr, tempfile, "tempdir", tempfile.tempdir)
        tempfile.tempdir = folder
        for package in ("graphs", "workloads", "quantize"):  # Their advice is for a user's models.
            logger = logging.getLogger(f"trtfleet.{package}")
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield Path(folder)


def _outcome(check: str, where: str, case: Case, subject: Subject) -> Finding:
    try:
        return Finding(check, "ok", f"{where}: {case(subject) or 'holds'}")
    except CannotCheck as reason:
        return Finding(check, "missing", f"{where}: not checked, as {reason}", "Nothing to mend.")
    except (Unmet, TrtfleetError) as error:
        cause = str(error)
    except Exception:  # One case's defect must not cost the report the others.
        cause = traceback.format_exc(limit=-3).strip()
    return Finding(check, "broken", f"{where}: {cause}", _REPORT_IT)
