"""From a recipe and calibration data to a plan."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from trtfleet.graphs.graph import Graph
from trtfleet.quantize.calibration import CannotRun, Samples
from trtfleet.quantize.equalization import choose_factors, equalize, find_streams
from trtfleet.quantize.layers import (
    QUANTIZED,
    WITH_ACTIVATIONS,
    MatrixLayer,
    can_take,
    find_layers,
    gains_from,
    int4_block_size,
)
from trtfleet.quantize.mixed_precision import nodes_needing_fp32
from trtfleet.quantize.placement import Placement, place, quantizable_tensors
from trtfleet.quantize.plan import FORMAT_VERSION, LayerPlan, Plan, short_floats, weights_hash
from trtfleet.quantize.recipes import needs_data
from trtfleet.quantize.reconstruction import apply_fits, reconstruct
from trtfleet.quantize.regions import find_regions
from trtfleet.quantize.rules import nearest_names, ruled_precisions, rules_for
from trtfleet.quantize.sensitivity import layers_to_keep_float, measure_sensitivity
from trtfleet.quantize.smoothing import awq_factors, smooth, smoothquant_factors
from trtfleet.quantize.statistics import CACHE_VERSION, Statistics, cached_statistics, collect
from trtfleet.quantize.weights import (
    LARGEST_CODE,
    MIN_FP16_SCALE,
    channel_scales,
    prune_two_of_four,
    usable_scale,
)
from trtfleet.records.config import Recipe
from trtfleet.records.errors import InputError, TrialError
from trtfleet.records.files import cached_folder, hash_json
from trtfleet.records.quantization import QuantizationSettings
from trtfleet.records.runtimes import GraphTarget
from trtfleet.records.samples import Array
from trtfleet.records.workload import Workload

_FLOATS = ("fp32", "fp16", "bf16")
_FITTING_VALUES = 1 << 26  # Of the largest tensor, over all samples. About ten such are in memory.
_LEAST_FITTING_SAMPLES = 16
_NEEDS = {
    "int8_weights": "MatMul or Gemm with constant weights",
    "int4_weights": "MatMul or Gemm with constant weights whose input width is a multiple of 64",
}


class Planner:
    """Makes the plan for one simplified graph, whose weights it prunes and rescales on the way."""

    def __init__(
        self,
        graph: Graph,
        graph_key: object,
        workload: Workload,
        recipe: Recipe,
        settings: QuantizationSettings,
        target: GraphTarget,
        given_scales: Mapping[str, float] | None,
    ) -> None:
        self._graph, self._recipe, self._settings = graph, recipe, settings
        self._for_cpu = target.can.quantizes_for_cpu and recipe.precision == "int8"
        self._given_scales = given_scales
        self._samples = Samples.choose(workload, settings)
        self._has_data = workload.calibration is not None
        self._weights_hash = weights_hash(workload.graph)
        self._layers = find_layers(graph)
        self._float_type = recipe.precision if recipe.precision in _FLOATS else settings.float_type
        self._ruled = ruled_precisions(rules_for(settings.rules, recipe.precision), graph.nodes)
        self.regions = find_regions(graph, self._layers) if recipe.precision in QUANTIZED else {}
        self._spared = {
            name
            for name, region in self.regions.items()
            if region in recipe.float_regions and name not in self._ruled
        }
        with graph.linked():
            self._sparse_layers = [
                name
                for name, layer in self._layers.items()
                if recipe.sparsity
                and self._ruled.get(name) != "fp32"
                and prune_two_of_four(graph, layer)
            ]
        self._key = [graph_key, self._samples.key(), self._sparse_layers]
        self._unequalized: Statistics | None = None
        self._equalization = self._equalize() if recipe.equalization and self._has_data else {}
        self._smoothing = self._smoothing_factors()
        if self._smoothing:
            smooth(graph, self._layers.values(), self._smoothing)
            self._key.append(
                [recipe.smoothquant_alpha, recipe.int4_method, settings.int4_block_size]
            )
            self._key.append(sorted(self._smoothing))
            del self.statistics
        self.sensitivity: dict[str, float] = {}

    @cached_property
    def statistics(self) -> Statistics:
        graph, layers = self._graph, self._layers.values()

        def make() -> Statistics:
            tensors = quantizable_tensors(graph, layers, self._for_cpu)
            batch_size = self._settings.calibration_batch_size
            return collect(graph, self._samples, layers, tensors, batch_size)

        try:
            return cached_statistics([self._key, self._for_cpu], self._settings.fresh_since, make)
        except CannotRun:
            if needs_data(self._recipe) and self._recipe.calibrator != "tensorrt":
                raise
            return Statistics()  # Overflow is then judged from the graph's structure alone.

    def plan(self, layer_times_ms: Mapping[str, float] | None = None) -> Plan:
        recipe = self._recipe
        chosen = self._choose_layers() if recipe.precision in QUANTIZED else {}
        if recipe.keep_float_share:
            self.sensitivity = self._measure(self._plan_for(chosen))
            free = {n: value for n, value in self.sensitivity.items() if n not in self._ruled}
            for name in layers_to_keep_float(free, recipe.keep_float_share, layer_times_ms):
                for node in self._layers[name].attention or [self._layers[name].node]:
                    chosen.pop(node.name, None)
            if not chosen:
                raise TrialError(
                    "unsupported",
                    f"keep_float_share = {recipe.keep_float_share} leaves no layer in "
                    f"{recipe.precision}. Lower it.",
                )
        plan = self._plan_for(chosen)
        if self._has_data and (recipe.bias_fitting or recipe.weight_rounding == "learned"):
            plan = reconstruct(
                self._graph, plan, self._fitting_samples(), bool(recipe.bias_fitting)
            )
            apply_fits(self._graph, plan)
        return plan

    @cached_property
    def _probabilities(self) -> set[str]:
        return {it.attention[1].input[0] for it in self._layers.values() if it.attention}

    @property
    def original_peaks(self) -> dict[str, float]:
        """Of each tensor, before equalization."""
        return (self._unequalized or self.statistics).peaks

    def _equalize(self) -> dict[str, list[float]]:
        streams = find_streams(self._graph, self._layers)
        factors = {
            name: short_floats(chosen)
            for name, stream in streams.items()
            if (chosen := choose_factors(self._graph, stream, self.statistics)) is not None
        }
        if factors:
            equalize(self._graph, streams, factors)
            self._key.append(hash_json(factors))
            self._unequalized = self.statistics
            del self.statistics
        return factors

    def _fitting_samples(self) -> Samples:
        lengths = self.statistics.channel_lengths
        largest = max(
            (n * self._layers[name].input_width for name, n in lengths.items()), default=0
        )
        share = _FITTING_VALUES / max(largest, 1)
        return self._samples.first(
            max(int(share * len(self._samples.rows)), _LEAST_FITTING_SAMPLES)
        )

    def _smoothing_factors(self) -> dict[str, Array]:
        recipe = self._recipe
        if not recipe.smoothquant_alpha and recipe.int4_method != "awq":
            return {}
        inputs = {self._layers[name].node.input[0] for name in self._choose_layers()}
        layers = [layer for layer in self._layers.values() if layer.node.input[0] in inputs]
        if recipe.smoothquant_alpha:
            return smoothquant_factors(
                self._graph, layers, self.statistics, recipe.smoothquant_alpha
            )
        return awq_factors(self._graph, layers, self.statistics, self._settings.int4_block_size)

    def _choose_layers(self) -> dict[str, str]:
        precision = self._recipe.precision
        wanted = {name: self._ruled.get(name, precision) for name in self._layers}
        wanted.update(dict.fromkeys(self._spared, self._float_type))
        able = {
            name: wanted[name]
            for name, layer in self._layers.items()
            if wanted[name] in QUANTIZED
            and can_take(layer, wanted[name])
            and all(wanted[product.name] in QUANTIZED for product in layer.attention)
        }
        if self._given_scales is not None:
            able = {name: able[name] for name in able if self._has_given_scales(self._layers[name])}
        gaining = {
            name: able[name]
            for name in able
            if name in self._ruled
            or gains_from(self._layers[name], able[name], self.statistics.shapes)
        }
        if not able:
            needs = _NEEDS.get(precision, "Conv, MatMul or Gemm with constant FP32 weights")
            spared = " that the rules leave to it" if self._ruled else ""
            raise TrialError(
                "unsupported", f"{precision} needs a {needs}; the graph has none{spared}."
            )
        # A model too small to gain is quantized all the same: the row must be what it says.
        return gaining or able

    def _has_given_scales(self, layer: MatrixLayer) -> bool:
        scales = self._given_scales or {}
        if layer.attention:
            return all(name in scales for product in layer.attention for name in product.input)
        if layer.node.input[0] not in scales:
            raise InputError(
                f"{self._settings.plan} has no scale for the tensor {layer.node.input[0]!r}, which "
                f"{layer.name} reads. Its nearest names are "
                f"{nearest_names(layer.node.input[0], list(scales))}. Use the ONNX file that the "
                "cache was made from, or keep that node in fp16 with a rule."
            )
        return True

    def _measure(self, plan: Plan) -> dict[str, float]:
        if not self._has_data:
            raise TrialError(
                "unsupported",
                "keep_float_share ranks layers on calibration data. Give the model some.",
            )
        samples = self._samples.first(self._settings.sensitivity_samples)
        recipe = asdict(replace(self._recipe, keep_float_share=None, settings_hash=None))
        key = [CACHE_VERSION, self._key, samples.key(), recipe, plan.model_dump()]

        def fill(folder: Path) -> None:
            measured = measure_sensitivity(self._graph, plan, samples)
            (folder / "sensitivity.json").write_text(json.dumps(measured))

        folder = cached_folder("sensitivity", key, fill)
        return dict(json.loads((folder / "sensitivity.json").read_text()))

    def _plan_for(self, chosen: Mapping[str, str]) -> Plan:
        recipe, graph = self._recipe, self._graph
        float_nodes = [name for name, precision in self._ruled.items() if precision in _FLOATS]
        float_nodes += sorted(self._spared)
        placement = Placement()
        if recipe.precision in WITH_ACTIVATIONS and recipe.calibrator != "tensorrt":
            placement = place(
                graph,
                [self._layers[name] for name in chosen],
                recipe.precision,
                float_nodes=set(float_nodes),
                scaled=self._given_scales or self.statistics.histograms,
                for_cpu=self._for_cpu,
            )
        # Asking for the statistics takes a pass over the samples, which BF16 does without.
        scales = self._activation_scales(placement, self.statistics) if placement.tensors() else {}
        layers = {name: self._layer_plan(self._layers[name], chosen[name]) for name in chosen}
        fp32_nodes = self._fp32_nodes(placement, scales, layers)
        calibrated = self._has_data if needs_data(recipe) else None
        original = {}
        # Smoothing adds tensors that the model lacks, and rules out a calibration cache.
        if self._unequalized and not self._smoothing:
            original = self._activation_scales(placement, self._unequalized)
        return Plan.model_validate(
            {
                "format_version": FORMAT_VERSION,
                "precision": recipe.precision,
                "weights_hash": self._weights_hash,
                "float_type": self._float_type,
                "calibrated": True if self._given_scales else calibrated,
                "weight_rounding": recipe.weight_rounding or "nearest",
                "tensors": {
                    name: {
                        "precision": recipe.precision,
                        "scale": scale,
                        "unequalized_scale": original.get(name),
                    }
                    for name, scale in scales.items()
                },
                "layers": {
                    name: layers.get(name)
                    or {"precision": "fp32" if name in fp32_nodes else self._float_type}
                    for name in self._layers
                },
                "fp32_nodes": [
                    node.name
                    for node in graph.nodes
                    if node.name in fp32_nodes
                    and (node.name in layers or node.name not in self._layers)
                ],
                "float_nodes": [
                    name for name in float_nodes if name not in self._layers and chosen
                ],
                "sparse_layers": self._sparse_layers,
                "smoothing": {name: short_floats(f) for name, f in self._smoothing.items()},
                "equalization": self._equalization,
            }
        )

    def _activation_scales(self, placement: Placement, statistics: Statistics) -> dict[str, float]:
        ranges = {name: self._range_of(name, statistics) for name in placement.tensors()}
        settled = False
        while not settled:  # Concatenations may share tensors.
            settled = True
            for group in placement.tied:
                members = [name for name in group if name in ranges]
                widest = max(ranges[name] for name in members)
                settled &= all(ranges[name] == widest for name in members)
                ranges.update(dict.fromkeys(members, widest))
        # A tensor that was zero throughout tells nothing of its range.
        largest = LARGEST_CODE.get(self._recipe.precision, 1.0)
        return {n: short_floats(usable_scale((r or 1.0) / largest)) for n, r in ranges.items()}

    def _range_of(self, tensor: str, statistics: Statistics) -> float:
        if self._given_scales is not None:
            return self._given_scales[tensor] * LARGEST_CODE["int8"]
        # Attention's few large probabilities are the ones that matter, so none is clipped.
        is_probability = tensor in self._probabilities
        calibrator = "max" if is_probability else self._recipe.calibrator or "max"
        return statistics.range_of(tensor, calibrator, self._settings.percentile)

    def _layer_plan(self, layer: MatrixLayer, precision: str) -> LayerPlan:
        entry: dict[str, object] = {"precision": precision}
        if precision == "int4_weights":
            entry["block_size"] = int4_block_size(layer, self._settings.int4_block_size)
        elif layer.has_weights and self._recipe.calibrator != "tensorrt":
            weight = self._graph.weights[layer.node.input[1]]
            if not np.isfinite(weight).all():
                raise TrialError(
                    "unsupported", f"The weights of {layer.name} hold NaN or infinity."
                )
            scale = channel_scales(weight, layer.out_axis, precision)
            # Axis 1 of a grouped transposed convolution's weights spans one group, not all outputs.
            is_shared = layer.node.op_type == "ConvTranspose" and layer.groups > 1
            per_tensor = is_shared or self._recipe.weight_granularity == "tensor"
            entry["weight_scale"] = short_floats(scale.max() if per_tensor else scale)
            means = self.statistics.channel_means.get(layer.name)
            if self._recipe.bias_correction and self._has_data and means is not None:
                entry["input_mean"] = [float(f"{mean:.4g}") for mean in means]
        return LayerPlan.model_validate(entry)

    def _fp32_nodes(
        self, placement: Placement, scales: Mapping[str, float], layers: Mapping[str, LayerPlan]
    ) -> set[str]:
        if self._float_type == "fp32":
            return set()
        peaks = self.statistics.peaks if self._float_type == "fp16" else {}
        nodes = nodes_needing_fp32(self._graph, peaks, self._float_type)
        # Raising a scale to FP16's floor costs INT8 its levels; FP8 has exponents to spare.
        floor = MIN_FP16_SCALE / (64 if self._recipe.precision == "fp8" else 2)
        nodes.update(
            n for n, reads in placement.reads.items() if min(map(scales.__getitem__, reads)) < floor
        )
        nodes.update(n for n, e in layers.items() if np.max(e.weight_scale or 1.0) < floor)
        nodes.difference_update(n for n, ruled in self._ruled.items() if ruled == self._float_type)
        return nodes.union(name for name, ruled in self._ruled.items() if ruled == "fp32")
