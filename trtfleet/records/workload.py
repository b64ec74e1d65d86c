"""A model and its data, prepared once. Every folder named here is whole and never changes."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from trtfleet.records.scales import Scale

if TYPE_CHECKING:  # `trtfleet --help` imports this file, and does without numpy.
    from trtfleet.records.samples import Array, PixelInput

# Part of every cache key. Raise it when what is written under an unchanged key changes.
CACHE_VERSION = 1
IMAGE_SIZE = "image_size"
SEQUENCE = "sequence"
TOKEN_MULTIPLE = 8  # Tensor cores work on such sizes.
SAMPLES = "samples"  # Of a waveform.
BATCH = "batch"
GRAPH_FILE = "model.onnx"
PLAN_FILE = "plan.json"
PIPELINE_FOLDER = "pipeline"  # In an evaluation folder, and in an export.
TORCH_FILE = "module.pt"


@dataclass(frozen=True)
class TensorSpec:
    """A graph's input or output. A string in `shape` names a dynamic dimension."""

    name: str
    dtype: str  # As numpy names it.
    shape: tuple[int | str, ...]
    batch_axis: int | None

    def converted(self, values: Array) -> Array:
        """A batch of stored samples, as this input takes it."""
        return values.astype(self.dtype, order="C", copy=False)


@dataclass(frozen=True)
class Workload:
    """One model at one value of each dynamic dimension other than the batch."""

    name: str
    model_hash: str
    data_hash: str | None  # Of the evaluation samples and labels; None where there are none.
    graph: Path  # Holds GRAPH_FILE and its external weights, as the user's precision has them.
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    # Samples (see `records.samples`), with whatever scoring needs: labels, reference outputs.
    # Where the user gave no data, a few synthetic samples that serve only to check outputs.
    evaluation: Path
    calibration: Path | None = None  # Samples.
    dims: dict[str, int] = field(default_factory=dict)
    # What production needs an engine to accept: input name to (min, opt, max) shapes.
    shape_ranges: dict[str, tuple[tuple[int, ...], ...]] = field(default_factory=dict)
    fixed_batch_size: int | None = None
    # Set where the graph arrived quantized: it is then run as it is, under this precision's name.
    fixed_precision: str | None = None
    # Holds TORCH_FILE: a pickled module that takes `inputs` in order and returns `outputs`.
    torch_module: Path | None = None
    metric: str | None = None  # None where no accuracy can be reported.
    reference_accuracy: float | None = None
    # Row columns that describe the graph: model_parameters, model_flops_per_sample and so on.
    features: dict[str, float] = field(default_factory=dict)
    # As in the columns of these names.
    calibration_hash: str | None = None
    metric_hash: str | None = None
    decoding_hash: str | None = None
    # Of the evaluation and calibration data together: the `data_hash` of rows without those.
    mixed_data_hash: str | None = None
    scale: Scale = field(default_factory=Scale)  # The metric's.
    pixel_input: PixelInput | None = None  # Its one input in 8 bits, where the data is pictures.
    reference_device: str | None = None  # The GPU that computed the reference, if one did.

    @property
    def mask_input(self) -> TensorSpec | None:
        """The input that tells a text's tokens from its padding, if texts can be cut by it."""
        first = self.inputs[0]
        is_text = len(first.shape) == 2 and first.shape[1] in self.dims and "int" in first.dtype
        masks = (it for it in self.inputs if "mask" in it.name.lower() and it.shape == first.shape)
        is_per_sample = all(it.batch_axis is not None for it in self.outputs)
        return next(masks, None) if is_text and is_per_sample else None

    def input_shapes(
        self, batch_size: int, length: int | None = None
    ) -> dict[str, tuple[int, ...]]:
        """Each input's shape at a batch size, and with texts padded to `length` if that is set."""
        sizes = {**self.dims, BATCH: batch_size}
        if length and self.mask_input:
            sizes[str(self.mask_input.shape[1])] = length
        return {
            spec.name: tuple(sizes[size] if isinstance(size, str) else size for size in spec.shape)
            for spec in self.inputs
        }


@dataclass(frozen=True)
class RewrittenGraph:
    """A workload's graph in one recipe, for one target."""

    folder: Path  # Holds GRAPH_FILE, its external weights and PLAN_FILE.
    # None where the recipe needs no calibration; False where it does and had no data.
    calibrated: bool | None = None
    # Node name to the precision asked of it: "fp32", "fp16", "int8" and so on.
    requested_precisions: dict[str, str] = field(default_factory=dict)
    # Nodes that a weakly typed builder must be told to keep in FP32.
    fp32_nodes: tuple[str, ...] = ()
    # Node name to the output error that quantizing it alone causes, where that was measured.
    sensitivity: dict[str, float] = field(default_factory=dict)
    regions: dict[str, str] = field(default_factory=dict)  # By node name; see `quantize.regions`.
