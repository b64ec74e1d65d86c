"""A result row. Each column is declared here alone. Unknown is null, never zero."""

from datetime import datetime
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, get_args

SCHEMA_VERSION = 1
STATUSES = (
    *("ok", "unsupported", "build_failed", "out_of_memory"),
    *("wrong_output", "timeout", "crashed", "skipped"),
)
Text = str | None
Int = int | None
Float = float | None
Bool = bool | None


class Identity(TypedDict, total=False):
    schema_version: Annotated[int, "The store's format version"]
    campaign: Annotated[str, "The campaign's name"]
    trial_id: Annotated[str, "Unique to this row"]
    config_id: Annotated[str, "The same for one configuration on every device"]
    purpose: Annotated[str, "`search`, `placement`, `anchor`, `screen`, `confirm` or `baseline`"]
    started_at: Annotated[datetime, "When the trial began, in UTC"]
    origin: Annotated[str, "`measured` or `imported`"]
    model_hash: Annotated[Text, "Hash of the model before any rewrite"]
    data_hash: Annotated[Text, "Hash of the evaluation samples, as preprocessed, and their labels"]
    calibration_hash: Annotated[Text, "Hash of the calibration samples; null where none apply"]
    metric_hash: Annotated[Text, "Hash of your own metric's source and what it imports"]
    decoding_hash: Annotated[Text, "Hash of the output, class order, postprocess and reference"]
    engine_hash: Annotated[Text, "SHA-256 of the engine that was timed"]


class Configuration(TypedDict, total=False):
    model: Annotated[str, "The model's name"]
    runtime: Annotated[str, "The runtime's name in the campaign"]
    precision: Annotated[str, "The precision that was asked for"]
    calibrator: Annotated[Text, "How activation ranges were chosen; null where none applies"]
    calibrated: Annotated[Bool, "False where scales were needed and there was no data"]
    sparsity: Annotated[Bool, "Whether weights were pruned to 2:4"]
    batch_size: Annotated[int, "Samples in one run"]
    input_shapes: Annotated[Text, "JSON: each input's shape"]
    config: Annotated[str, "JSON: the whole configuration"]
    quantized_regions: Annotated[Text, "Their names; empty where a plan or the model decides"]
    placed: Annotated[Bool, "Whether the placement search made this configuration"]


class Outcome(TypedDict, total=False):
    status: Annotated[str, ", ".join(f"`{status}`" for status in STATUSES)]
    error: Annotated[Text, "The cause of a failure, in the runtime's own words"]
    float_fallback: Annotated[Text, "JSON: the `nodes` that built only in float, and the `cause`"]
    outdated: Annotated[Text, "Why the campaign, as last run, would not produce this row"]


class Speed(TypedDict, total=False):
    latency_ms: Annotated[Float, "Median time of one batch"]
    latency_low_ms: Annotated[Float, "Lower end of the median's 95% interval"]
    latency_high_ms: Annotated[Float, "Upper end of the median's 95% interval"]
    latency_p90_ms: Annotated[Float, "90th percentile; null if confirmed in under 10 runs"]
    latency_p99_ms: Annotated[Float, "99th percentile; null if confirmed in under 100 runs"]
    latency_with_copies_ms: Annotated[Float, "Median with host-device copies"]
    soak_latency_ms: Annotated[Float, "Median at the end of a soak under load"]
    throughput_per_s: Annotated[Float, "Samples a second: batch size over `latency_ms`"]


class Serving(TypedDict, total=False):
    throughput_1_instance_per_s: Annotated[Float, "Samples a second with copies, one at a time"]
    throughput_2_instances_per_s: Annotated[Float, "The same with two batches under way"]
    throughput_4_instances_per_s: Annotated[Float, "The same with four"]
    profile_times: Annotated[Text, "JSON: each profile's time with copies, by busy instances"]
    serving_goal: Annotated[Text, "JSON: the limit and the lengths that the next columns are for"]
    rate_per_gpu_per_s: Annotated[Float, "The most requests a second within that limit"]
    request_p99_ms: Annotated[Float, "A request's p99 at that rate; with no rate, its lowest p99"]
    max_batch_size: Annotated[Int, "The batcher's largest batch, for that rate"]
    instances: Annotated[Int, "Its instances, for each length"]
    queue_delay_ms: Annotated[Float, "How long it lets a request wait for others"]
    load_tested: Annotated[Bool, "Whether the rate and its p99 are measured, and not simulated"]
    simulated_rate_per_s: Annotated[Float, "The rate from which a load test started"]


class Quality(TypedDict, total=False):
    accuracy: Annotated[Float, "The metric's figure, on the whole evaluation set unless partial"]
    accuracy_metric: Annotated[Text, "What `accuracy` measures"]
    accuracy_unit: Annotated[Text, "`share`, `number`, or a unit such as `dB`; null means `share`"]
    accuracy_direction: Annotated[Text, "`higher` or `lower` is better; null means `higher`"]
    accuracy_drop: Annotated[Float, "How much worse than the FP32 reference, in that unit"]
    accuracy_drop_low: Annotated[Float, "Lower end of the drop's paired 95% interval"]
    accuracy_drop_high: Annotated[Float, "Upper end of the drop's paired 95% interval"]
    accuracy_inherited: Annotated[Bool, "Whether accuracy is from another engine of this recipe"]
    accuracy_partial: Annotated[Bool, "Whether it is from a sample that surely missed the targets"]
    evaluated_samples: Annotated[Int, "The size of the evaluation set, or of that sample"]
    correct_samples: Annotated[Text, "Base64 of `numpy.packbits`: which samples were right"]
    output_error: Annotated[Float, "Relative distance from the FP32 reference's outputs"]


class Cost(TypedDict, total=False):
    energy_mj_per_sample: Annotated[Float, "The whole board's energy, under sustained load"]
    power_w: Annotated[Float, "Mean power over the energy window"]
    memory_mib: Annotated[Float, "Device memory for weights, activations and buffers"]
    engine_mib: Annotated[Float, "The serialized engine's size"]
    rewrite_s: Annotated[Float, "Making its graph on the driver, which trials may share"]
    build_s: Annotated[Float, "Building and loading, just-in-time compilation included"]
    evaluate_s: Annotated[Float, "Running and scoring the evaluation set"]
    measure_s: Annotated[Float, "Warming up, timing and metering"]


class Model(TypedDict, total=False):
    model_parameters: Annotated[Float, "Weights in the graph"]
    model_flops_per_sample: Annotated[Float, "Floating-point operations for one sample"]
    model_activation_bytes_per_sample: Annotated[Float, "FP32 bytes that its layers write"]
    model_layers: Annotated[Float, "Nodes in the graph"]


class Hardware(TypedDict, total=False):
    device_type: Annotated[str, "A short, stable name such as `T4`; stored in the path only"]
    device_name: Annotated[Text, "The name that the driver gives"]
    device_uuid: Annotated[str, "The card's unique id"]
    compute_capability: Annotated[Text, "Such as `8.9`; null for a CPU"]
    host: Annotated[str, "The machine"]
    device_memory_mib: Annotated[Float, "The card's memory"]
    multiprocessors: Annotated[Int, "The card's SM count"]
    max_sm_clock_mhz: Annotated[Float, "The card's highest SM clock"]
    memory_bandwidth_gb_per_s: Annotated[Float, "Peak, from the bus width and clock"]
    power_limit_w: Annotated[Float, "The enforced limit"]
    sm_clock_mhz: Annotated[Float, "Median under load"]
    memory_clock_mhz: Annotated[Float, "Median under load"]
    temperature_c: Annotated[Float, "Highest under load"]
    throttle_reasons: Annotated[Text, "Why the card lowered its clocks; empty where it did not"]
    gpu_shared: Annotated[Bool, "Whether another process was on the GPU"]


class Method(TypedDict, total=False):
    backend: Annotated[Text, "`tensorrt`, `tensorrt-rtx`, `onnxruntime` or `torch`"]
    runtime_version: Annotated[Text, "The backend's version"]
    driver_version: Annotated[Text, "NVIDIA's driver"]
    cuda_version: Annotated[Text, "The newest CUDA that the driver serves"]
    cuda_binding: Annotated[Text, "`pycuda` or `cuda-bindings`"]
    trtfleet_version: Annotated[Text, "The release that measured it"]
    timer: Annotated[Text, "`cuda_events` or `wall_clock`"]
    cuda_graph: Annotated[Bool, "Whether runs replayed a CUDA graph"]
    transfer_mode: Annotated[Text, "`device`, or `copies` if `latency_ms` includes them"]
    tolerances: Annotated[Text, "JSON: the limits that the outputs were held to"]
    run_count: Annotated[Int, "Timed runs"]
    energy_method: Annotated[Text, "`counter` or `power`; null where neither works"]
    energy_window_s: Annotated[Float, "How long energy was metered"]
    energy_error_share: Annotated[Float, "Energy's standard error, as a share, from NVML's counter"]
    build_cache: Annotated[Text, "`warm` or `cold`: the timing or runtime cache"]
    built_precisions: Annotated[Text, "JSON: the share of layers built in each precision"]
    sparse_layers: Annotated[Int, "Layers that got sparse kernels"]


class Row(
    Identity,
    Configuration,
    Outcome,
    Speed,
    Serving,
    Quality,
    Cost,
    Model,
    Hardware,
    Method,
    total=False,
):
    """One trial, from the actor to the store. It stays a dict, as pandas and Arrow take it."""


# A table's row, with whatever columns the table has.
Cells = dict[str, Any]


class Column(NamedTuple):
    name: str
    kind: Literal["text", "int", "float", "bool", "time"]
    meaning: str


def _column(name: str, annotation: Any) -> Column:
    kinds: dict[type, Any] = {
        str: "text",
        int: "int",
        float: "float",
        bool: "bool",
        datetime: "time",
    }
    kind, meaning = get_args(annotation)
    return Column(name, kinds[(*get_args(kind), kind)[0]], meaning)


COLUMN_GROUPS: dict[str, tuple[Column, ...]] = {
    group.__name__: tuple(_column(*field) for field in group.__annotations__.items())
    for group in (
        *(Identity, Configuration, Outcome, Speed, Serving),
        *(Quality, Cost, Model, Hardware, Method),
    )
}
COLUMNS = {column.name: column for group in COLUMN_GROUPS.values() for column in group}
