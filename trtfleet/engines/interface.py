"""What every runtime offers the worker."""

from __future__ import annotations

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from trtfleet.records.batching import Profile
from trtfleet.records.layers import Layer
from trtfleet.records.runtimes import RuntimeInfo
from trtfleet.records.samples import Array
from trtfleet.records.workload import TensorSpec

MIB = 1 << 20
Shape = tuple[int, ...]
Shapes = dict[str, Shape]  # By input.
# Times of consecutive runs in milliseconds, a few at a time, for as long as it is read.
# Sending it seconds asks for that long a pause, before the chunk after the one that it then gives.
RunTimes = Generator[list[float], float | None, None]


@dataclass(frozen=True)
class BuildRequest:
    """One engine to build. Paths are strings, because this crosses between Python versions."""

    graph_file: str
    input_shapes: dict[str, Shape]
    precision: str
    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    shape_ranges: dict[str, tuple[Shape, ...]] = field(default_factory=dict)
    sparsity: bool = False
    workspace_mib: int | None = None
    optimization_level: int | None = None
    cuda_graph: bool = False
    fp32_nodes: tuple[str, ...] = ()
    requested_precisions: dict[str, str] = field(default_factory=dict)
    calibration_folder: str | None = None  # Samples for the runtime's own calibrator.
    torch_file: str | None = None
    # Where a serialized engine is kept. One that is already there is loaded in place of a build.
    engine_file: str | None = None
    # The same for the kernels that a runtime compiles as it loads the engine.
    kernels_file: str | None = None
    compile_only: bool = False  # Write those two files and load nothing; see `Compiler`.
    # Each of `config.RUNTIME_OPTIONS` that the configuration sets, so a new one needs no field.
    options: dict[str, Any] = field(default_factory=dict)
    # Where the engine is to serve: each profile's least, tuned and most shapes, in its order.
    profiles: dict[Profile, tuple[Shapes, ...]] = field(default_factory=dict)
    is_existing: bool = False  # The user gave `engine_file`, so nothing is known of it.

    def profile_shapes(self) -> dict[Profile, Shapes]:
        """An engine that is not built to serve has one."""
        tuned = {profile: shapes for profile, (_, shapes, _) in self.profiles.items()}
        return tuned or {Profile(self.batch_size): self.input_shapes}

    @property
    def batch_size(self) -> int:
        sizes = (
            self.input_shapes[spec.name][spec.batch_axis]
            for spec in self.inputs
            if spec.batch_axis is not None
        )
        return next(sizes, 1)


class Engine(Protocol):
    """A model ready to run at one set of input shapes."""

    # What only the engine knows of its row: timer, cuda_graph, memory_mib, build_cache.
    columns: dict[str, Any]

    def infer(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Run one batch, by the same path that is timed. The caller owns the result."""

    def run_times(self, with_copies: bool) -> RunTimes:
        """Run the last batch given to `infer` again and again, keeping the device busy."""

    def layers(self) -> list[Layer]:
        """Profile each layer. This may slow later runs, so it comes last."""

    def close(self) -> None:
        """Free the device's memory."""


class Backend(Protocol):
    """One runtime on one device."""

    info: RuntimeInfo

    def build(self, request: BuildRequest) -> Engine:
        """Raises `TrialError`, or the runtime's own exception."""


class Compiler(Backend, Protocol):
    """A backend whose `info.builds_on_cpu` is true."""

    def compile(self, request: BuildRequest) -> dict[str, Any]:
        """Write the engine and its kernels, and run nothing on the device. Gives `build_cache`."""


class ServedEngine(Engine, Protocol):
    def launch(self) -> None:
        """Start the last batch given to `infer` again, with its copies."""

    def is_done(self) -> bool:
        """Whether that batch's outputs are on the host. It does not wait."""


class ServingBackend(Backend, Protocol):
    """A backend whose `info.max_instances` is above 0."""

    def instance(self, request: BuildRequest, profiles: Sequence[Profile]) -> list[ServedEngine]:
        """The engine that `build` made, loaded again for these profiles, on a stream of its own."""
