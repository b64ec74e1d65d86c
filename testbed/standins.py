"""Stand-ins for GPUs that the test machine lacks, and faults to inject into them.

The worker, its supervisor and ONNX Runtime are real; only the device's identity is made up. The
environment of the runner, or of its Ray node, steers them:

- STANDIN_GPUS: "T4" or "T4,A100,RTX4060", indexed by CUDA_VISIBLE_DEVICES.
- STANDIN_NODE: tells apart the cards of nodes that share this machine; by default its cache folder.
- STANDIN_FAULTS: a folder, watched for `inject_fault`. Each finished build adds a line to its
  `builds.log`, and a build that meets a fault writes its process id to `KIND-ID.taken`.
  While its file `offloads` says "hang", "abort" or "wrong", each offload meets that fault.

A runtime named "builder" also writes an engine file, as TensorRT does. One named "compiler" writes
its kernels too, and says that it builds on the CPU, as TensorRT-RTX does. One named "fussy" builds
no quantized convolution, and logs a cause that names no node, as TensorRT-RTX 1.6 does.
"""

import os
import sys
import time
import uuid
from pathlib import Path

from trtfleet.records.runtimes import RuntimeSpec

STANDIN_PYTHON = str(Path(__file__).with_name("standin-python"))
FAULT_KINDS = ("hang", "abort", "out_of_memory", "poison", "pause", "none")
os.environ["STANDIN_REAL_PYTHON"] = sys.executable


def standin_runtime(name="standin"):
    return RuntimeSpec(name, "onnxruntime", python=STANDIN_PYTHON)


def inject_fault(folder, kind):
    """Make one coming build meet the fault. Builds meet them in the order in which they were made.

    Returns the marker that appears when a build has met it. A "pause" lasts until that is deleted.
    """
    assert kind in FAULT_KINDS
    waiting = Path(folder) / f"{kind}-{time.monotonic_ns():020}{uuid.uuid4().hex[:8]}.fault"
    waiting.parent.mkdir(parents=True, exist_ok=True)
    waiting.touch()
    return waiting.with_suffix(".taken")
