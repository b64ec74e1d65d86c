"""Each name and argument that the adapter gives TensorRT, against NVIDIA's real Python bindings.

They import against empty libraries. That shows what exists, and nothing of what it does.
"""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from testbed.servers import SERVICES
from trtfleet.engines.tensorrt_dialects import DIALECTS, dialect_of

HERE, ROOT = Path(__file__).parent, Path(__file__).parents[2]
RELEASES = [it for it in (HERE / "releases.txt").read_text().splitlines() if it[0] != "#"]
WHEELS = Path(f"{SERVICES}-tensorrt", sys.implementation.cache_tag)
ADAPTER = [f"tensorrt_{it}.py" for it in ("backend", "builder", "engine", "existing", "tensors")]
ADAPTER.append("timing_caches.py")


def backend_of(release):
    return "tensorrt-rtx" if "-rtx-" in release else "tensorrt"


def release_of(version):
    (release,) = (it for it in RELEASES if f"=={version}." in it)
    return release


def make_empty_libraries(extension, folder):
    """Under each name that the bindings link to, with the few functions that they import."""

    def words(*command):
        return subprocess.check_output([*command, extension], text=True)

    functions = re.findall(r" U (?!_?Py|dl)(\w+)$", words("nm", "-Du"), re.MULTILINE)
    source = "".join(f"void *{name}(void) {{ return 0; }}\n" for name in functions)
    command = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / "empty.so"]
    subprocess.run(command, input=source, text=True, check=True)
    for name in re.findall(r"NEEDED.*\[(lib(?:nv|tensorrt).*)\]", words("readelf", "-d")):
        (folder / name).symlink_to("empty.so")


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    if not all((WHEELS / it).is_dir() for it in RELEASES):
        assert not os.environ.get("CI"), f"{WHEELS} lacks a release"
        pytest.skip("TensorRT's bindings are not installed; .ci/install-services installs them")

    def driven(release, source=ROOT):
        folder = tmp_path_factory.mktemp("bindings")
        (extension,) = (WHEELS / release).glob("*_bindings/tensorrt*.so")
        make_empty_libraries(extension, folder)
        arguments = [backend_of(release), extension.parent.name, folder]
        environment = {
            "PYTHONPATH": os.pathsep.join(map(str, [source, ROOT, WHEELS / release])),
            "LD_LIBRARY_PATH": str(folder),
            "TRTFLEET_CACHE": str(folder),
        }
        command = [sys.executable, HERE / "drive_adapter.py", *arguments]
        return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)

    return driven


@pytest.fixture(scope="module")
def outcomes(drive):
    return {release: drive(release) for release in RELEASES}


@pytest.mark.parametrize("release", RELEASES)
def test_the_adapter_uses_only_what_this_release_has(outcomes, release):
    assert outcomes[release].returncode == 0, outcomes[release].stderr


def test_the_check_reaches_every_name_in_the_adapter(outcomes):
    ran = {tuple(it) for done in outcomes.values() for it in json.loads(done.stdout)["ran"]}
    missed = set()
    for file in ADAPTER:
        nodes = list(ast.walk(ast.parse((ROOT / "trtfleet/engines" / file).read_text())))
        messages = {it for node in nodes if isinstance(node, ast.Raise) for it in ast.walk(node)}
        used = (it for it in nodes if isinstance(it, ast.Attribute) and it not in messages)
        missed |= {(file, it.lineno, it.attr) for it in used if (file, it.lineno) not in ran}
    assert not missed, "Have drive_adapter.py reach these lines."


def test_the_names_outside_the_adapter_exist(outcomes):
    """Of the exported script and the offline compiler, which other tests run."""
    classes = {"self.engine": "ICudaEngine", "self.context": "IExecutionContext"}
    classes |= {"self.runtime": "Runtime", "self.config": "IRuntimeConfig"}
    known = set()
    for done in outcomes.values():
        for name, members in json.loads(done.stdout)["names"].items():
            known |= {("trt", name), *((name, it) for it in members)}
    used = set()
    for path in (ROOT / "trtfleet").rglob("*.py"):
        if path.name not in ADAPTER and "trt.Logger(" in (text := path.read_text()):
            for node in (it for it in ast.walk(ast.parse(text)) if isinstance(it, ast.Attribute)):
                owner = ast.unparse(node.value)
                is_tensorrts = owner in classes or re.fullmatch(r"trt(\.[A-Z]\w+)?", owner)
                if is_tensorrts and not node.attr.startswith("__"):
                    used.add((classes.get(owner, owner.removeprefix("trt.")), node.attr))
    assert ("IExecutionContext", "execute_async_v3") in used
    assert used - known == set()


def test_each_supported_version_is_checked_from_its_oldest_release_on():
    versions = [(backend_of(it), it.partition("==")[2]) for it in RELEASES]
    supported = {it for table in DIALECTS.values() for it in table.values()}
    assert supported - {dialect_of(*it) for it in versions} == {dialect_of("tensorrt", "8.5.3")}
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for extra in ("tensorrt-cu12", "rtx-cu12"):
        assert release_of(re.search(r">=([\d.]+)", extras[extra][0])[1])


@pytest.mark.parametrize(
    ("version", "file", "right", "wrong", "said"),
    [
        ("11.4", "backend", "trt.Runtime(", "trt.RunTime(", "RunTime"),
        ("11.4", "engine", "execute_async_v3", "execute_async_v2", "execute_async_v2"),
        ("11.4", "engine", ".nvtx_verbosity", ".nvtx_verbose", "nvtx_verbose"),
        ("11.4", "builder", "SPARSE_WEIGHTS", "SPARSE_WEIGHT", "SPARSE_WEIGHT"),
        ("11.4", "builder", "trt.MemoryPoolType.WORKSPACE, ", "", "set_memory_pool_limit is given"),
        ("11.4", "tensors", "def notify_shape", "def notify_shapes", "calls no notify_shapes"),
        ("11.4", "dialects", "device_memory_size_v2", "device_memory_size", "device_memory_size"),
        ("10.12", "builder", '"INT8", "FP16"', '"INT8", "F16"', "F16"),
    ],
)
def test_a_misspelt_name_fails_the_check(drive, tmp_path, version, file, right, wrong, said):
    (tmp_path / "trtfleet").mkdir()
    shutil.copy(ROOT / "trtfleet/__init__.py", tmp_path / "trtfleet")
    (tmp_path / "trtfleet/records").symlink_to(ROOT / "trtfleet/records")
    engines = shutil.copytree(ROOT / "trtfleet/engines", tmp_path / "trtfleet/engines")
    path = engines / f"tensorrt_{file}.py"
    path.write_text(path.read_text().replace(right, wrong))
    done = drive(release_of(version), tmp_path)
    assert done.returncode and said in done.stderr.splitlines()[-1], done.stderr
