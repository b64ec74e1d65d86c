"""For each engine that is asked about: whether it fits, whether it builds, and its accuracy."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from trtfleet import quantize
from trtfleet.checking import building
from trtfleet.checking.building import TENSORRT, Verdict
from trtfleet.graphs.graph import is_op
from trtfleet.graphs.session import GraphError
from trtfleet.quantize.layers import WITH_ACTIVATIONS
from trtfleet.quantize.rewriting import why_impossible
from trtfleet.quantize.verifying import simulation
from trtfleet.recommender.features.catalogue import Specs
from trtfleet.records.activities import activity
from trtfleet.records.campaign import Campaign
from trtfleet.records.columns import Row
from trtfleet.records.config import Config
from trtfleet.records.cores import cpu_threads
from trtfleet.records.errors import TrialError
from trtfleet.records.onnx_files import read_onnx
from trtfleet.records.runtimes import GraphTarget
from trtfleet.records.samples import Batch, read_batches
from trtfleet.records.tolerances import tolerance_key
from trtfleet.records.workload import GRAPH_FILE, RewrittenGraph, Workload
from trtfleet.workloads.scoring.verdict import Score, score

logger = logging.getLogger(__name__)
_MOST_BUILDS_AT_ONCE = 4  # Each holds several copies of the weights.
_SCORING_BATCH_SIZE = 8


@dataclass(frozen=True)
class Question:
    """One engine on one GPU. The configuration's runtime is the one that judges it."""

    workload: Workload
    config: Config
    device: Specs

    @property
    def target(self) -> GraphTarget:
        assert self.device.compute_capability
        return building.graph_target(self.config.runtime, self.device.compute_capability)


class Finding(NamedTuple):
    verdict: Verdict
    quality: Row  # With data, the columns of that group, from the CPU.


def judge(campaign: Campaign, questions: Sequence[Question]) -> list[Finding]:
    """Builds run side by side, and beside the rewrites that later ones need."""
    pool = ThreadPoolExecutor(min(cpu_threads(), _MOST_BUILDS_AT_ONCE))
    documented = cache(building.documented)
    try:
        started = [_start(campaign, question, pool, documented) for question in questions]
        verdicts = [it.result() if isinstance(it, Future) else it for it in started]
    finally:
        pool.shutdown(cancel_futures=True)

    scores: dict[tuple[Path, Path], Score] = {}
    findings = []
    for question, verdict in zip(questions, verdicts, strict=True):
        workload = question.workload
        if verdict.error or not (workload.data_hash or workload.calibration):
            findings.append(Finding(verdict, {}))
            continue
        graph = _rewritten(campaign, question)
        if (key := (workload.evaluation, graph.folder)) not in scores:
            scores[key] = _scored(campaign, question, graph)
        if problem := scores[key].problem:
            error = f"On the CPU, {problem}. Use a wider precision, or a rule for some layers."
            verdict = Verdict("wrong_output", "a run on the CPU", error)
        findings.append(Finding(verdict, {**scores[key].columns, "calibrated": graph.calibrated}))
    return findings


def _rewritten(campaign: Campaign, question: Question) -> RewrittenGraph:
    recipe = question.config.recipe
    with activity(f"Rewriting {question.workload.name} in {recipe.precision}"):
        return quantize.rewrite(question.workload, recipe, question.target, campaign.quantization)


def _start(
    campaign: Campaign,
    question: Question,
    pool: ThreadPoolExecutor,
    documented: Callable[[Path], Verdict],
) -> Verdict | Future[Verdict]:
    workload, config, target = question.workload, question.config, question.target
    if reason := why_impossible(workload, config.recipe, target):
        return Verdict("unsupported", "the catalogue", f"{reason}. Choose another precision.")
    if workload.fixed_batch_size not in (None, config.batch_size):
        error = f"The batch is fixed at {workload.fixed_batch_size}. Export it with a dynamic one."
        return Verdict("unsupported", "the model's inputs", error)
    is_plain = config.runtime == TENSORRT and _is_sure_to_rewrite(campaign, question)
    # A rewrite is slow, and adds only what TensorRT documents. But it may spell a refused node out.
    if is_plain and not (verdict := documented(workload.graph / GRAPH_FILE)).error:
        return verdict
    try:
        file = _rewritten(campaign, question).folder / GRAPH_FILE
    except TrialError as error:
        return Verdict(error.status, "rewriting the graph", str(error))
    if config.runtime == TENSORRT:
        return documented(file)
    assert target.compute_capability
    shapes = workload.input_shapes(config.batch_size)
    return pool.submit(building.compiled, file, shapes, target.compute_capability)


def _is_sure_to_rewrite(campaign: Campaign, question: Question) -> bool:
    """Whether the graph will have this precision's form, and that is not needed for scoring."""
    workload, precision = question.workload, question.config.recipe.precision
    settings = campaign.quantization
    if settings.rules or settings.plan or settings.passes or workload.data_hash:
        return False
    if precision in WITH_ACTIVATIONS:
        return _has_layer_to_quantize(workload.graph / GRAPH_FILE)
    return precision in ("fp32", "tf32", "fp16")


@cache
def _has_layer_to_quantize(file: Path) -> bool:
    graph = read_onnx(file).graph
    weights = {tensor.name for tensor in graph.initializer if len(tensor.dims) > 1}
    return any(is_op(it, "Conv", "Gemm", "MatMul") and it.input[1] in weights for it in graph.node)


def _scored(campaign: Campaign, question: Question, graph: RewrittenGraph) -> Score:
    """The rewritten graph on the CPU, with each result rounded as a GPU would round it."""
    workload, recipe = question.workload, question.config.recipe
    logger.info("Scoring %s in %s on the CPU.", workload.name, recipe.precision)
    batch_size = workload.fixed_batch_size or _SCORING_BATCH_SIZE
    batches = read_batches(workload.evaluation, workload.inputs, batch_size, pad=True)
    tolerance = "uncalibrated" if graph.calibrated is False else tolerance_key(recipe)
    try:
        run = simulation(graph, recipe, question.target).run
        outputs = (Batch(it.size, run(it.tensors)) for it in batches)
        return score(workload, outputs, tolerance, campaign.tolerances, batch_size)
    except GraphError as error:
        logger.warning("%s has no accuracy: ONNX Runtime cannot run it: %s.", workload.name, error)
        return Score({})
