"""Finding the first layer at which a `wrong_output` engine departs from FP32.

Marking inner tensors as outputs would change what fuses, and a rewrite may rescale them. So each
step leaves the layers up to one as the trial had them, keeps the rest in float, and judges the
model's own outputs. Only a graph that no rule can change is cut short instead.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import pandas as pd
from onnx import TensorProto

from trtfleet import __version__, quantize
from trtfleet.actors.supervisor import Worker
from trtfleet.graphs.graph import Graph, inner_nodes
from trtfleet.graphs.session import GraphError
from trtfleet.quantize.layers import QUANTIZED
from trtfleet.quantize.passes import after_passes
from trtfleet.quantize.recipes import given_plan
from trtfleet.quantize.starting import starting_graph
from trtfleet.records.cache_limit import using_cache
from trtfleet.records.capabilities import capabilities
from trtfleet.records.columns import Cells
from trtfleet.records.config import Recipe
from trtfleet.records.errors import InputError, TrialError, TrtfleetError
from trtfleet.records.runtimes import GraphTarget, why_unsupported
from trtfleet.records.workload import GRAPH_FILE, TensorSpec
from trtfleet.report.labels import counted, describe
from trtfleet.report.restoring import restore
from trtfleet.report.trials import find_trial
from trtfleet.report.variants import Outcome, Variants, cut_at, rules
from trtfleet.results import open_store

logger = logging.getLogger(__name__)

_SAMPLE_COUNTS = (32, 512)  # The steps use the fewest that show the fault.
_MOST_FAILED_BUILDS = 4
_CUT_TYPES: dict[int, str] = {TensorProto.FLOAT: "float32", TensorProto.FLOAT16: "float16"}


@dataclass(frozen=True)
class Bisection:
    """`findings` are sentences, and `builds` has a row for each engine that was built.

    `nodes` holds the first node that departs; several where failed builds hide which, and none
    where there is no such node. `rules` is the TOML that keeps them in float, where rules can.
    """

    findings: list[str]
    builds: pd.DataFrame
    nodes: tuple[str, ...] = ()
    rules: str | None = None
    is_mended: bool = False


@using_cache()
def bisect(location: str | Path, trial: str, campaign: str | Path | None = None) -> Bisection:
    """Find where a `wrong_output` trial goes wrong, by building engines on this machine.

    `campaign` is a campaign file, for where the model or its data have moved. Nothing is stored.
    """
    store = open_store(location)
    row = find_trial(store.read(), trial)
    if row["status"] != "wrong_output":
        raise InputError(
            f"Trial {row['trial_id']} ended as {row['status']}, and --bisect is for wrong_output. "
            "`trtfleet results` lists each trial's status."
        )
    is_ours = row["origin"] == "measured" and row["purpose"] != "baseline"
    if not is_ours or capabilities(row["backend"]).runs_module:
        raise InputError(f"Trial {row['trial_id']} ran no graph of ours. Choose another.")
    restored = restore(store, row, campaign)
    with closing(Worker(restored.runtime, use_gpu=row["device_type"] != "CPU")) as worker:
        return _Search(Variants(restored, worker, row["calibrated"] is not False), row).run()


class _Search:
    def __init__(self, variants: Variants, row: Cells) -> None:
        self._variants, self._row = variants, row
        self._recipe = variants.trial.config.recipe
        self._samples = variants.sample_count
        self._findings = [f"{describe(row)} on {row['device_type']} (trial {row['trial_id']})"]
        self._builds: list[Cells] = []

    def run(self) -> Bisection:
        variants = self._variants
        if reason := why_unsupported(self._recipe, variants.runtime, variants.device):
            raise InputError(f"{reason}. Run this on a {self._row['device_type']}.")
        for what, then, now in (
            ("the device", self._row["device_type"], variants.device.device_type),
            ("the runtime's version", self._row["runtime_version"], variants.runtime.version),
            ("trtfleet's version", self._row["trtfleet_version"], __version__),
        ):
            if then != now:
                self._say(f"Unlike then, {what} is {now} and not {then}.")
        try:
            wrong = self._reproduce()
        except TrialError as error:
            raise TrtfleetError(
                f"The trial's own engine now ends as {error.status}, so it cannot be bisected. "
                f"Try the machine and the runtime that it had. {error}"
            ) from None
        if wrong is None:
            return self._result()
        ladder = self._ladder()
        for narrow, wide in pairwise(ladder):
            name = wide.precision.upper()
            baseline = self._build(f"all in {name}", wide) or Outcome(None, None)
            if not baseline.problem:
                return self._bisect(narrow, wide, baseline, wrong)
            self._say(f"It is wrong in {name} too.")
            wrong = baseline
        return self._cut(ladder[-1], wrong)

    def _reproduce(self) -> Outcome | None:
        """The fault, if every run shows it. One that comes and goes would mislead each step."""
        variants, graph = self._variants, self._variants.graph(self._recipe)
        counts = [*(it for it in _SAMPLE_COUNTS if it < self._samples), self._samples]
        for attempt in range(2):
            with variants.on_device(self._recipe, graph) as run:
                for self._samples in counts:
                    if (first := variants.judge(run, self._samples)).problem:
                        break
                again = variants.judge(run, self._samples)
            wrong = first if first.problem else again
            self._note("as in the trial", wrong)
            if first.problem and again.problem and not attempt:
                self._say(f"The fault recurs: {first.problem}.")
                return first
            if wrong.problem:
                self._say(
                    f"The fault comes and goes with the same graph and samples: {wrong.problem}. "
                    "So it is the runtime's or the card's, and no bisection could be trusted."
                )
                return None
        self._say(
            f"The fault does not recur in two builds, each run twice. It was: {self._row['error']}."
        )
        self._say("`trtfleet run --retry-failed` measures the configuration again.")
        return None

    def _ladder(self) -> list[Recipe]:
        """The trial's recipe, and those of the wider types that its layers can be kept in."""
        variants, recipe = self._variants, self._recipe
        settings, runtime = variants.settings, variants.runtime
        if recipe.precision in ("fp32", "tf32") or variants.trial.workload.fixed_precision:
            return [recipe]
        ladder = [recipe]
        has_fp16 = (variants.plan_of(recipe) or settings).float_type == "fp16"
        if recipe.precision in QUANTIZED and has_fp16 and not runtime.target.can.quantizes_for_cpu:
            ladder.append(quantize.make_recipe(settings, "fp16", sparsity=recipe.sparsity))
        # The FP32 layers of a narrower engine may use TF32.
        widest = "tf32" if "tf32" in runtime.precisions else "fp32"
        return [*ladder, quantize.make_recipe(settings, widest)]

    def _bisect(self, narrow: Recipe, wide: Recipe, baseline: Outcome, wrong: Outcome) -> Bisection:
        variants = self._variants
        asked = self._precisions(narrow)
        kinds = QUANTIZED if narrow.precision in QUANTIZED else (narrow.precision,)
        suspects = [name for name in asked if asked[name] in kinds]
        if not suspects:
            return self._cut(narrow, wrong)
        # A rule of FP16 overrides the guard against overflow, so it must follow the guard.
        guarded = variants.graph(wide).requested_precisions if wide.precision == "fp16" else {}
        spared = {name: "fp16" if guarded.get(name) == "fp16" else "fp32" for name in suspects}
        # Each step repeats what the trial kept in float, so that no search decides anew.
        floats = {name: it for name, it in asked.items() if it not in QUANTIZED}
        pinned = replace(narrow, keep_float_share=None)
        # Errors add in squares. A layer that causes most of the whole is where half is passed.
        threshold = variants.limit
        if (wrong.error or 0) > threshold:
            threshold = min(threshold, math.hypot(wrong.error or 0, baseline.error or 0) / 2**0.5)
        outcomes = {"": baseline, suspects[-1]: wrong}

        def floats_after(node: str) -> dict[str, str]:
            return floats | {name: spared[name] for name in suspects[suspects.index(node) + 1 :]}

        def departs(node: str) -> bool | None:
            built = f"{narrow.precision.upper()} up to {node}"
            if not (outcome := self._build(built, pinned, floats_after(node))):
                return None
            outcomes[node] = outcome
            return bool(outcome.problem) or (outcome.error or 0) > threshold

        found = _narrow(suspects, lambda node: suspects[: suspects.index(node) + 1], departs)
        before = outcomes[["", *suspects][suspects.index(found[0])]].error
        after = outcomes[found[-1]].error
        is_gradual = bool(before and after and threshold < after < before * 2**0.5)
        change = f"the outputs' error goes from {_error(before)} to {_error(after)}"
        if after is None:
            change = str(outcomes[found[-1]].problem)
        if is_gradual:
            self._say(
                f"No one layer is at fault: the error grows gradually. At {_named(found)}, "
                f"{change}. Try keep_float_share, another calibrator or a wider precision."
            )
        else:
            self._say(
                f"Of {counted(len(suspects), 'layer')} in {narrow.precision.upper()}, the first "
                f"that departs is {_named(found)}: with it, {change}."
            )
        self._whose_fault(pinned, floats_after(found[-1]), outcomes[found[-1]])
        return self._mend({name: spared[name] for name in found}, is_gradual)

    def _precisions(self, recipe: Recipe) -> dict[str, str]:
        """What `recipe` asks of each node that a rule can name, in the graph's order."""
        variants = self._variants
        asked = variants.graph(recipe).requested_precisions
        source = after_passes(variants.trial.workload, recipe.passes, variants.settings)
        given = given_plan(variants.settings, recipe.precision)
        graph, _ = starting_graph(source, variants.settings, given)
        names = (it.name for node in graph.nodes for it in (node, *inner_nodes(node)))
        return {name: asked[name] for name in names if name in asked}

    def _whose_fault(self, recipe: Recipe, floats: Mapping[str, str], engine: Outcome) -> bool:
        """Says so, and returns whether it is the graph's."""
        variants, target = self._variants, self._variants.runtime.target
        if recipe.calibrator == "tensorrt":
            self._say("TensorRT chose the scales itself, so try another calibrator.")
            return False
        if not target.strongly_typed:  # Its graphs leave FP16 to a flag of the builder.
            target = GraphTarget(target.backend)
        logger.info("Running that graph on the CPU.")
        try:
            with variants.as_written(recipe, variants.graph(recipe, floats, target)) as run:
                written = variants.judge(run, self._samples)
        except (GraphError, TrialError) as error:
            self._say(f"Whether the graph or the runtime is at fault is unknown: {error}.")
            return False
        is_graphs = bool(written.problem or 2 * (written.error or 0) > (engine.error or math.inf))
        whose = "recipe's, not the runtime's" if is_graphs else "runtime's, not the recipe's"
        figure = "" if written.error is None else f" (error {_error(written.error)})"
        self._say(
            f"The fault is the {whose}: computed as written on the CPU, the same graph is "
            f"{'wrong too' if is_graphs else 'right'}{figure}."
        )
        return is_graphs

    def _mend(self, floats: Mapping[str, str], is_gradual: bool) -> Bisection:
        import tomlkit

        self._samples, limit = self._variants.sample_count, self._variants.limit
        outcome = self._build("as in the trial, with that in float", self._recipe, floats)
        is_mended = bool(outcome and not outcome.problem)
        if is_gradual and not is_mended:
            return self._result()
        how = f"With {_named([*floats])} in {'/'.join(sorted({*floats.values()})).upper()}"
        if outcome is None:
            self._say(f"{how}, there is no engine: {self._builds[-1]['problem']}")
        elif is_mended:
            figures = f", with an error of {_error(outcome.error)} against a limit of {limit:g}"
            self._say(
                f"{how}, the engine is mended: it passes on all {counted(self._samples, 'sample')}"
                f"{'' if outcome.error is None else figures}."
            )
        else:
            self._say(f"{how}, the engine is still wrong: {outcome.problem}.")
            self._say("Keep it so, run the campaign again and bisect the new trial for the next.")
        if self._variants.plan_of(self._recipe):
            self._say(f"Rules do not bear on a plan: set that in {self._variants.settings.plan}.")
            return self._result([*floats], None, is_mended)
        tables = [{"name": rule.name, "precision": rule.precision} for rule in rules(floats)]
        return self._result(
            [*floats], tomlkit.dumps({"quantization": {"rules": tables}}), is_mended
        )

    def _cut(self, recipe: Recipe, wrong: Outcome) -> Bisection:
        variants = self._variants
        if self._whose_fault(recipe, {}, wrong):
            if recipe.passes:
                self._say("Look at quantization.passes, which come before every recipe.")
            return self._result()
        graph = Graph.load(variants.graph(recipe).folder / GRAPH_FILE)
        data, types = graph.data_tensors(), graph.types()
        tensors = {
            node.name: name
            for node in graph.nodes
            if (name := node.output[0]) in data and name in types
            if types[name].element in _CUT_TYPES
        }

        def cut(node: str) -> Graph:
            return cut_at(graph, tensors[node], types[tensors[node]].element)

        def departs(node: str) -> bool | None:
            output = TensorSpec(tensors[node], _CUT_TYPES[types[tensors[node]].element], (), None)
            outcome = self._attempt(
                f"{recipe.precision.upper()} cut after {node}",
                lambda: variants.judge_cut(recipe, cut(node), output, self._samples),
            )
            return bool(outcome.problem) if outcome else None

        # The last, with no name, stands for the whole graph.
        found = _narrow([*tensors, ""], lambda node: {it.name for it in cut(node).nodes}, departs)
        if not found[-1]:
            self._say("No part of the graph that was built alone shows the fault.")
            return self._result()
        self._say(
            f"The first layer that departs is {_named(found)}, alone or as fused with those before "
            "it. No rule changes this graph: try another runtime, or another form of that layer."
        )
        return self._result(found)

    def _build(
        self, built: str, recipe: Recipe, floats: Mapping[str, str] | None = None
    ) -> Outcome | None:
        def judge() -> Outcome:
            with self._variants.on_device(recipe, self._variants.graph(recipe, floats)) as run:
                return self._variants.judge(run, self._samples)

        return self._attempt(built, judge)

    def _attempt(self, built: str, judge: Callable[[], Outcome]) -> Outcome | None:
        try:
            outcome = judge()
        except (TrialError, GraphError) as error:
            self._note(built, Outcome(str(error), None), getattr(error, "status", "unsupported"))
            return None
        self._note(built, outcome)
        return outcome

    def _note(self, built: str, outcome: Outcome, status: str | None = None) -> None:
        status = status or ("wrong_output" if outcome.problem else "ok")
        figures = {"samples": self._samples, "output_error": outcome.error}
        self._builds.append(
            {"engine": built, "status": status, **figures, "problem": outcome.problem}
        )
        logger.info("Build %d, %s: %s.", len(self._builds), built, status)

    def _say(self, finding: str) -> None:
        self._findings.append(finding)

    def _result(
        self, nodes: Sequence[str] = (), toml: str | None = None, is_mended: bool = False
    ) -> Bisection:
        return Bisection(self._findings, pd.DataFrame(self._builds), tuple(nodes), toml, is_mended)


def _narrow(
    suspects: list[str],
    covered_by: Callable[[str], Container[str]],
    departs: Callable[[str], bool | None],
) -> list[str]:
    """Halve `suspects`, whose last is known to depart. `departs` is None where a build fails."""
    failed: set[str] = set()
    while len(failed) < _MOST_FAILED_BUILDS and (
        untried := [node for node in suspects[:-1] if node not in failed]
    ):
        node = untried[len(untried) // 2]
        if (verdict := departs(node)) is None:
            failed.add(node)
        else:
            covered = covered_by(node)
            suspects = [it for it in suspects if (it in covered) == verdict]
    return suspects


def _named(nodes: Sequence[str]) -> str:
    if len(nodes) == 1:
        return nodes[0]
    return f"the {len(nodes)} layers from {nodes[0]} to {nodes[-1]} (no build told them apart)"


def _error(error: float | None) -> str:
    return "unknown" if error is None else f"{error:.2g}"
