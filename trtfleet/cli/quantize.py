"""`trtfleet quantize`: rewrite an ONNX model in another precision."""

from __future__ import annotations

import argparse
import logging
import re
import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from trtfleet.cli.targets import add_dim_option, dims_from
from trtfleet.records.activities import activity
from trtfleet.records.cache_limit import using_cache
from trtfleet.records.capabilities import BACKENDS
from trtfleet.records.config import PRECISIONS, RECIPE_DIMENSIONS, Dimension, Recipe
from trtfleet.records.errors import InputError, TrialError, did_you_mean, printable
from trtfleet.records.io_types import where_they_apply
from trtfleet.records.model_spec import ModelSpec
from trtfleet.records.quantization import QuantizationSettings
from trtfleet.records.runtimes import GraphTarget
from trtfleet.records.settings import read_toml, validate
from trtfleet.records.tolerances import Tolerances
from trtfleet.records.workload import RewrittenGraph, Workload

logger = logging.getLogger(__name__)
_RUNTIMES = {
    name: GraphTarget(name, max_opset=22) for name, it in BACKENDS.items() if not it.runs_module
}
_RUNTIMES["tensorrt-rtx"] = GraphTarget(
    "tensorrt-rtx", max_opset=24, missing_operators=("AffineGrid", "Attention", "CenterCropPad")
)
_RUNTIMES["tensorrt8"] = GraphTarget(
    strongly_typed=False, max_opset=17, missing_operators=("LayerNormalization",)
)
_CHOICES = [key for key in RECIPE_DIMENSIONS if key != "precision"]
_SETTINGS = ("calibration_samples", "seed", "percentile", "fresh_statistics")
_SENSITIVE_LAYERS_SHOWN = 10


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL.onnx", help="the model to rewrite; the file is left unchanged")
    add("--precision", choices=PRECISIONS, metavar="P", help=f"one of {', '.join(PRECISIONS)}")
    add("--out", required=True, type=Path, metavar="FILE", help="the ONNX file to write")
    add("--data", metavar="PATH", help="calibration samples, in any form that a campaign takes")
    add(
        "--target",
        metavar="GPU",
        help="the GPU to check the result for: a name, a compute capability, or cpu",
    )
    add(
        "--runtime",
        choices=_RUNTIMES,
        help="the runtime that will build it (default: tensorrt, versions 10 and 11)",
    )
    add_dim_option(add, "the size of a dynamic dimension during calibration; repeatable")
    add("--settings", type=Path, metavar="FILE", help="TOML with [quantization] or [tolerances]")
    add("--plan", type=Path, metavar="FILE", help="apply a plan or a TensorRT calibration cache")
    add(
        "--save-plan",
        type=Path,
        metavar="FILE",
        help="write each layer's precision and scales as JSON",
    )
    add(
        "--save-calibration-cache",
        type=Path,
        metavar="FILE",
        help="write the scales as a TensorRT calibration cache",
    )
    add = parser.add_argument_group("recipe").add_argument
    for key in _CHOICES:
        add(f"--{key.replace('_', '-')}", **_flag(RECIPE_DIMENSIONS[key]))
    add = parser.add_argument_group("calibration").add_argument
    add(
        "--calibration-samples",
        type=int,
        metavar="N",
        help="calibrate on at most N samples (default: 512)",
    )
    add("--seed", type=int, help="the random seed that chooses those samples")
    add("--percentile", type=float, help="where the percentile calibrator clips (default: 99.99)")
    add("--fresh-statistics", action="store_true", default=None, help="ignore cached statistics")


def _flag(dimension: Dimension) -> dict[str, Any]:
    (default,) = dimension.default
    shown = "on" if default is True else default
    flag = {"default": None, "help": dimension.help + (f" (default: {shown})" if default else "")}
    if dimension.kind is bool:
        return flag | {"action": argparse.BooleanOptionalAction if default else "store_true"}
    # TensorRT's own calibrator works in a build, and leaves no scales in a file.
    if choices := [it for it in get_args(dimension.kind) if it != "tensorrt"]:
        return flag | {"choices": choices}
    return flag | {"type": dimension.kind, "metavar": "X"}


@using_cache()
def execute(arguments: argparse.Namespace) -> int:
    from trtfleet import quantize, workloads
    from trtfleet.cli.progress import live_display

    settings, tolerances = _settings(arguments)
    model = _model(arguments)
    _refuse_overwrites(arguments, [*model.local_paths(), *settings.local_paths()])
    choices = {key: value for key in _CHOICES if (value := getattr(arguments, key)) is not None}
    recipe = quantize.make_recipe(settings, _precision(arguments, settings), **choices)
    target = _target(arguments)
    with live_display(), activity(f"Preparing {model.name}"):
        (workload,) = workloads.prepare(
            model, calibration_samples=settings.calibration_samples, seed=settings.seed
        )
    recipe = where_they_apply(recipe, workload)
    for key, value in choices.items():
        if value and value not in ("fp32", getattr(recipe, key)):
            logger.warning("--%s does not apply here, and was ignored.", key.replace("_", "-"))
    quantize.check([workload], settings, [target.backend])
    try:
        with live_display(), activity(f"Rewriting {model.name} in {recipe.precision}"):
            graph = quantize.rewrite(workload, recipe, target, settings)
    except TrialError as error:
        place = f" for {arguments.target}" if arguments.target else ""
        raise InputError(
            f"{arguments.model} has no {recipe.precision} form{place}: {error}"
        ) from None
    with live_display(), activity("Comparing its outputs with FP32's"):
        verification = quantize.verify(workload, graph, recipe, target, settings, tolerances)
    quantize.save(
        graph,
        arguments.out,
        plan=arguments.save_plan,
        calibration_cache=arguments.save_calibration_cache,
    )
    if graph.calibrated is False:
        logger.warning(
            "With no --data the scales are uncalibrated: time this model, never ship it."
        )
    elif workload.fixed_precision:
        logger.warning("%s is already quantized, and was written as it is.", arguments.model)
    elif recipe.precision == "fp16" and not workload.calibration and not settings.plan:
        logger.warning("With no --data, overflow in FP16 was looked for on random inputs only.")
    lines = [*_summary(arguments.out, graph, recipe), *verification.summary()]
    shapes, builds = _shapes(model, workload), True
    if target.compute_capability and target.can.needs_symmetric_qdq and target.strongly_typed:
        builds, line = _checked(arguments, recipe, target, shapes)
        lines.append(line)
    if builds:
        lines += _build_line(arguments.out, graph, recipe, target, shapes)
    print(printable("\n".join(lines)))
    return int(not builds)


def _checked(
    arguments: argparse.Namespace,
    recipe: Recipe,
    target: GraphTarget,
    shapes: Mapping[str, tuple[int, ...]],
) -> tuple[bool, str]:
    """Whether the file may build in its runtime, as `check` would say, and a line that says so."""
    from trtfleet.checking import building

    assert target.compute_capability
    verdict = building.documented(arguments.out)
    is_refused = target.backend == building.TENSORRT and verdict.error
    if not (is_refused or building.why_not_compiled(target.compute_capability)):
        verdict = building.compiled(
            arguments.out, shapes, target.compute_capability, recipe.sparsity
        )
    # What only TensorRT-RTX refuses may still build in TensorRT.
    is_certain = is_refused or (target.backend == building.RTX and verdict.error)
    outcome = (
        "It does not build" if is_certain else "It may not build" if verdict.error else "It passes"
    )
    line = f"{outcome} for {arguments.target}, checked by {verdict.checked_by}."
    if target.backend == building.TENSORRT or verdict.checked_by == building.BY_DOCUMENTATION:
        line += f" {building.caveat(verdict.checked_by)}"
    return not is_certain, f"{line} {verdict.error or ''}".strip()


def _settings(arguments: argparse.Namespace) -> tuple[QuantizationSettings, Tolerances]:
    table: Any = {}
    tolerances = Tolerances()
    if arguments.settings:
        tables = read_toml(arguments.settings)
        table = tables.get("quantization", {} if "tolerances" in tables else None)
        if not isinstance(table, dict):
            raise InputError(f"{arguments.settings} has no [quantization] table. Add one.")
        tolerances = validate(Tolerances, tables.get("tolerances", {}), arguments.settings)
    flags = {key: value for key in _SETTINGS if (value := getattr(arguments, key)) is not None}
    if arguments.plan:
        flags["plan"] = arguments.plan.absolute()
    validate(QuantizationSettings, flags, "the command line")
    origin = arguments.settings or "the command line"
    return validate(QuantizationSettings, table | flags, origin), tolerances


def _model(arguments: argparse.Namespace) -> ModelSpec:
    table = {"source": arguments.model, "calibration": arguments.data, "dims": dims_from(arguments)}
    return validate(ModelSpec, table, "the command line")


def _refuse_overwrites(arguments: argparse.Namespace, sources: list[Path]) -> None:
    taken = [*sources, *filter(None, [arguments.settings])]
    for flag in ("--out", "--save-plan", "--save-calibration-cache"):
        path = getattr(arguments, flag[2:].replace("-", "_"))
        if path is None:
            continue
        if path.is_dir():
            raise InputError(f"{flag} {path} is a folder. Name a file.")
        if any(path.resolve() == other.resolve() for other in taken):
            raise InputError(
                f"{flag} {path} would overwrite a file that this command reads or writes. "
                "Choose another name."
            )
        taken.append(path)


def _precision(arguments: argparse.Namespace, settings: QuantizationSettings) -> str:
    from trtfleet.quantize.plan import planned_precision, read_plan

    planned = planned_precision(read_plan(settings.plan)) if settings.plan else None
    if planned and arguments.precision not in (None, planned):
        raise InputError(f"{settings.plan} is for {planned}. Use --precision {planned}, or none.")
    if not (precision := arguments.precision or planned):
        raise InputError(f"Give --precision, as one of {', '.join(PRECISIONS)}.")
    return str(precision)


def _target(arguments: argparse.Namespace) -> GraphTarget:
    name = (arguments.target or "").strip()
    if name.lower() == "cpu":
        target = _RUNTIMES[arguments.runtime or "onnxruntime"]
        if target.can.needs_gpu:
            raise InputError("Only ONNX Runtime runs on a CPU. Leave out --runtime or --target.")
        return target
    target = _RUNTIMES[arguments.runtime or "tensorrt"]
    return replace(target, compute_capability=_compute_capability(name)) if name else target


def _compute_capability(name: str) -> tuple[int, int]:
    from trtfleet.recommender.features.catalogue import catalogue_types, specs_of

    if match := re.fullmatch(r"(?:sm[_ ]?)?(\d{1,2})\.?(\d)", name.lower()):
        return int(match[1]), int(match[2])
    if (capability := specs_of(name).compute_capability) is None:
        raise InputError(
            f"--target: no GPU known here is named {name!r}."
            f"{did_you_mean(name.upper(), catalogue_types())} "
            "For any other, give its compute capability, such as 8.9."
        )
    return capability


def _summary(out: Path, graph: RewrittenGraph, recipe: Recipe) -> list[str]:
    counts = Counter(graph.requested_precisions.values())
    nodes = ", ".join(f"{count} {precision}" for precision, count in counts.most_common())
    lines = [f"Wrote {out}. Nodes: {nodes}."]
    chosen = [f"{key} = {value}" for key in _CHOICES if (value := getattr(recipe, key))]
    if chosen:
        lines.append(f"Recipe: {', '.join(chosen)}.")
    if graph.fp32_nodes:
        lines.append(f"Kept in FP32: {', '.join(graph.fp32_nodes)}.")
    if graph.sensitivity:
        lines.append("The most sensitive layers, with the output error that each causes alone:")
        ranked = sorted(graph.sensitivity.items(), key=lambda entry: -entry[1])
        for name, error in ranked[:_SENSITIVE_LAYERS_SHOWN]:
            lines.append(f"  {error:7.2%}  {graph.requested_precisions.get(name, ''):12}  {name}")
    return lines


def _shapes(model: ModelSpec, workload: Workload) -> dict[str, tuple[int, ...]]:
    """Each dynamic input's shape as it was calibrated, at the batch that the model came with."""
    from trtfleet.graphs.interface import fixed_batch_size, read_inputs
    from trtfleet.records.onnx_files import read_onnx

    batch_size = workload.fixed_batch_size
    if batch_size is None and model.kind == "onnx":
        original = read_onnx(Path(model.source))
        batch_size = fixed_batch_size(read_inputs(original, model.source, {}, model.dims))
    shapes = workload.input_shapes(batch_size or 1)
    return {it.name: shapes[it.name] for it in workload.inputs if it.shape != shapes[it.name]}


def _build_line(
    out: Path,
    graph: RewrittenGraph,
    recipe: Recipe,
    target: GraphTarget,
    shapes: Mapping[str, tuple[int, ...]],
) -> list[str]:
    flags = ["--sparsity=enable"] if recipe.sparsity else []
    if target.strongly_typed:
        flags += target.can.build_command[1:]
    else:
        flags += {"fp16": ["--fp16"], "int8": ["--int8", "--fp16"]}.get(recipe.precision, [])
        if graph.fp32_nodes:
            layers = ",".join(f"{name}:fp32" for name in graph.fp32_nodes)
            flags += ["--precisionConstraints=prefer", f"--layerPrecisions={layers}"]
    flags += ["--noTF32"] if recipe.precision == "fp32" else []
    if shapes:
        # trtexec takes a name that holds a colon in single quotes.
        names = [f"'{name}'" if ":" in name else name for name in shapes]
        sizes = ["x".join(map(str, shape)) for shape in shapes.values()]
        flags.append(f"--shapes={','.join(map(':'.join, zip(names, sizes, strict=True)))}")
    builders = target.can.build_command[:1]
    return [f"To build it: {shlex.join([it, f'--onnx={out}', *flags])}" for it in builders]
