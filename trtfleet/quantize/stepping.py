"""Running a graph on all samples a few nodes at a time, while the rest of it is edited."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

from onnx import NodeProto, ValueInfoProto, helper

from trtfleet.graphs.graph import Graph, tensors_read
from trtfleet.quantize.calibration import open_session
from trtfleet.records.samples import Array


class Stepper:
    """Each node runs once, and a tensor is held only until its last reader has run."""

    def __init__(self, graph: Graph, batches: Iterable[Mapping[str, Array]]) -> None:
        self._graph, self._opsets = graph, graph.skeleton().opset_import
        self._batches = [dict(batch) for batch in batches]
        # Edits change weights only, so who makes and reads the other tensors is found once.
        self._nodes = list(graph.nodes)
        self._due = {name: at for at, it in enumerate(self._nodes) for name in it.output if name}
        self._reads_left = Counter(name for it in self._nodes for name in tensors_read(it))

    def values_of(self, tensor: str) -> list[Array]:
        """For each batch, a tensor that is still to be made or read. Edits to it carry on."""
        if tensor not in self._batches[0]:
            self._advance_to(tensor)
        return [batch[tensor] for batch in self._batches]

    def _advance_to(self, tensor: str) -> None:
        due = self._take_nodes_for(tensor)
        reads = [name for node in due for name in tensors_read(node) if name]
        self._reads_left.subtract(reads)
        wanted = dict.fromkeys(reads)
        read = [name for name in self._batches[0] if name in wanted]
        made = [name for node in due for name in node.output if name]
        later = {it for it in (*self._batches[0], *made) if self._reads_left[it] or it == tensor}
        written = [name for name in made if name in later]
        model = helper.make_model(
            helper.make_graph(
                due,
                "step",
                [_described(name, self._batches[0][name]) for name in read],
                [ValueInfoProto(name=name) for name in written],
            ),
            ir_version=4,
            opset_imports=self._opsets,
        )
        weights = self._graph.weights
        step = Graph(model, {name: weights[name] for name in wanted if name in weights})
        with open_session(step, keep_quantizers=True) as session:
            for batch in self._batches:
                batch.update(session.run({name: batch[name] for name in read}))
                for name in batch.keys() - later:
                    del batch[name]

    def _take_nodes_for(self, tensor: str) -> list[NodeProto]:
        """Those that `tensor` needs and that have not run, in the graph's order."""
        places, waiting = [], [tensor]
        while waiting:
            if (at := self._due.get(waiting.pop())) is not None:
                places.append(at)
                waiting += tensors_read(self._nodes[at])
                for name in filter(None, self._nodes[at].output):
                    del self._due[name]
        return [self._nodes[at] for at in sorted(places)]


def _described(name: str, values: Array | list[Array]) -> ValueInfoProto:
    if isinstance(values, list):
        element = helper.np_dtype_to_tensor_dtype(values[0].dtype)
        return helper.make_tensor_sequence_value_info(name, element, None)
    element = helper.np_dtype_to_tensor_dtype(values.dtype)
    return helper.make_tensor_value_info(name, element, [None] * values.ndim)
