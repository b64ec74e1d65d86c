"""A space as a tree of choices, which knows what is still unmeasured below each choice."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

from trtfleet.records.config import RUNTIME_OPTIONS, Config, Recipe
from trtfleet.search.space.configurations import DeviceSpace
from trtfleet.search.space.failures import FailureHistory

# `settings_hash` follows from the others.
_RECIPE_KEYS = tuple(it.name for it in fields(Recipe) if it.name != "settings_hash")
# A repeated proposal changes from the end of this order, which keeps its graph and its caches.
_OPTION_KEYS = (*RUNTIME_OPTIONS, "batch_size")


@dataclass(frozen=True)
class Dimension:
    """One thing that varies. Numbers are sorted, with None (switched off) first."""

    name: str
    choices: tuple[Any, ...]
    ordered: bool


@dataclass(slots=True)
class Node:
    children: dict[Any, Node] = field(default_factory=dict)
    untaken: int = 0
    promising: int = 0  # Untaken, and not put off.
    config: Config | None = None


class SpaceTree:
    """Each level of the tree is a dimension, and each leaf a configuration."""

    def __init__(self, space: DeviceSpace) -> None:
        self.space = space
        self.root = Node()
        self.taken: set[Config] = set()
        self.put_off: set[Config] = set()
        self._failures = FailureHistory(space.families)
        self._dim_names = sorted({name for _, dims, _, _ in space.families for name, _ in dims})
        self._names = ("model", *self._dim_names, "runtime", *_RECIPE_KEYS, *_OPTION_KEYS)
        points = [(config, self._values(config)) for config in space]
        self._levels = [
            level
            for level in range(len(self._names))
            if any(values[level] != points[0][1][level] for _, values in points)
        ]
        for config, values in points:
            node = self.root
            for level in self._levels:
                node.untaken = node.promising = node.untaken + 1
                node = node.children.get(values[level]) or _add_child(node, values[level])
            node.untaken, node.promising, node.config = 1, 1, config
        # None at a level that only follows from those above it, as a sole calibrator does.
        self.dimensions = list(self._find_dimensions())

    def path(self, config: Config) -> list[Any]:
        """The choice that leads to `config` at each level."""
        values = self._values(config)
        return [values[level] for level in self._levels]

    def parameters(self, config: Config) -> dict[str, Any]:
        """The value of each dimension that applies to `config`."""
        found = {}
        node = self.root
        for dimension, value in zip(self.dimensions, self.path(config), strict=True):
            if dimension and applies(node):
                found[dimension.name] = value
            node = node.children[value]
        return found

    def describe(self, config: Config) -> str:
        """A few words that tell `config` from the others."""
        words = [config.model, config.runtime, config.recipe.precision]
        if config.baseline:
            return f"{config.model} {config.runtime} existing engine batch {config.batch_size}"
        recipe = config.recipe
        shown = (
            self.parameters(config)
            if config in self.space
            else {
                "keep_float_share": recipe.keep_float_share,
                "float_regions": "+".join(recipe.float_regions) or None,
            }
        )
        for name, value in shown.items():
            if name not in ("model", "runtime", "precision", "batch_size") and value is not None:
                words.append(f"{name}={str(value).lower()}")
        batch = "batches up to" if len(config.batch_sizes) > 1 else "batch"
        return " ".join([*words, f"{batch} {config.batch_size}"])

    def open_choices(self, node: Node) -> list[Any]:
        """The choices at `node` that lead to something worth measuring next."""
        if self.root.promising:
            return [value for value, child in node.children.items() if child.promising]
        return [value for value, child in node.children.items() if child.untaken]

    def take(self, config: Config) -> None:
        """Never propose `config` again."""
        if config not in self.taken:
            self.taken.add(config)
            self._count(config, untaken=-1, promising=-(config not in self.put_off))

    def note_outcome(self, config: Config, status: str) -> None:
        """Leave what is bound to fail until nothing else is left."""
        for family in self._failures.note(config, status):
            for member in self.space.families[family]:
                is_doomed = self._failures.is_doomed(member)
                if member not in self.taken and is_doomed != (member in self.put_off):
                    self.put_off ^= {member}
                    self._count(member, untaken=0, promising=-1 if is_doomed else 1)

    def _count(self, config: Config, untaken: int, promising: int) -> None:
        nodes = [self.root]
        for value in self.path(config):
            nodes.append(nodes[-1].children[value])
        for node in nodes:
            node.untaken += untaken
            node.promising += promising

    def _values(self, config: Config) -> tuple[Any, ...]:
        dims = dict(config.dims)
        recipe = (getattr(config.recipe, key) for key in _RECIPE_KEYS)
        return (
            config.model,
            *(dims.get(name) for name in self._dim_names),
            config.runtime,
            *(",".join(value) or None if isinstance(value, tuple) else value for value in recipe),
            *(getattr(config, key) for key in _OPTION_KEYS),
        )

    def _find_dimensions(self) -> Iterator[Dimension | None]:
        nodes = [self.root]
        for level in self._levels:
            name = self._names[level]
            if 0 < level <= len(self._dim_names):
                name = f"dims.{name}"
            choices = list({value: 0 for node in nodes if applies(node) for value in node.children})
            ordered = all(value is None or type(value) in (int, float) for value in choices)
            if ordered:
                choices.sort(key=lambda value: -1 if value is None else value)
            branches = any(len(node.children) > 1 for node in nodes)
            yield Dimension(name, tuple(choices), ordered) if branches else None
            nodes = [child for node in nodes for child in node.children.values()]


def applies(node: Node) -> bool:
    """Whether the dimension chosen at `node` means anything there."""
    return list(node.children) != [None]


def _add_child(node: Node, value: Any) -> Node:
    child = node.children[value] = Node()
    return child
