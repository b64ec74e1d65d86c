"""Which nodes make and read each tensor, kept true through edits without a walk of the graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator

from onnx import NodeProto


class Links:
    """A node may stop reading or making a tensor freely. When it starts to, it must be noted."""

    def __init__(
        self, nodes: Iterable[NodeProto], tensors_read: Callable[[NodeProto], list[str]]
    ) -> None:
        self._tensors_read = tensors_read
        # Nodes go by `id`, since they compare by content, and slowly.
        self._readers: dict[str, dict[int, NodeProto]] = defaultdict(dict)
        self._producers: dict[str, NodeProto] = {}
        self.removed: dict[int, NodeProto] = {}
        for node in nodes:
            self.note(node)

    def note(self, node: NodeProto) -> None:
        if id(node) not in self.removed:
            for name in self._tensors_read(node):
                self._readers[name][id(node)] = node
            self._producers.update((name, node) for name in node.output if name)

    def readers(self, name: str) -> Iterator[NodeProto]:
        known = self._readers[name]
        for key, node in list(known.items()):
            if key in self.removed or name not in self._tensors_read(node):
                del known[key]
            else:
                yield node

    def producer(self, name: str) -> NodeProto | None:
        node = self._producers.get(name)
        return node if node and id(node) not in self.removed and name in node.output else None

    def remove_unread(self, nodes: Iterable[NodeProto | None], outputs: Container[str]) -> None:
        """Those of `nodes` that nothing needs, and then what only they needed."""
        due = list(nodes)
        while due:
            if (node := due.pop()) is None or id(node) in self.removed:
                continue
            if not any(it in outputs or any(self.readers(it)) for it in node.output if it):
                self.removed[id(node)] = node
                due += map(self.producer, self._tensors_read(node))
