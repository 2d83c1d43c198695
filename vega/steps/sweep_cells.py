"""A sweep's matrix to its cells."""

import itertools
import math
import re
from dataclasses import dataclass
from typing import Any

from vega.config.binding import expect_mapping
from vega.config.findings import Findings, suggestion
from vega.config.node import Node
from vega.search.parameters import same
from vega.search.space import sample_key
from vega.trainer.recipe import DATASET_PARTS, ROUTED_PREFIXES

MAX_CELLS = 10_000
_LONGEST_NAME = 100
_TRAINING_KEYS = ("batch_size", "transforms", "shuffle", "drop_last", "train_portion", "folds")
Values = dict[str, Node]


@dataclass(frozen=True)
class Cell:
    id: int
    axes: Values  # what tells it from the others
    hps: Values  # with the settings that apply to it

    @property
    def name(self) -> str:
        """Such as `3-regnet_x_200mf,num_classes=10`. It is safe as a folder's name."""
        words = []
        for key, node in self.axes.items():
            value, last = label(node.plain()), key.rpartition(".")[2]
            words.append(value if last in ("type", *ROUTED_PREFIXES) else f"{last}={value}")
        return re.sub(r"[^\w.,=+-]+", "_", f"{self.id}-{','.join(words)}", flags=re.ASCII)[:_LONGEST_NAME].rstrip("._")


def label(value: Any) -> str:
    if isinstance(value, dict):
        return "_".join(map(label, value.values()))
    return (
        "x".join(map(label, value))
        if isinstance(value, list)
        else str(value).lower()
        if isinstance(value, bool)
        else str(value)
    )


def read_cells(matrix: Node, exclude: Node, include: Node, settings: Node, findings: Findings) -> list[Cell]:
    """The last axis changes fastest, and included cells come at the end."""
    axes = {key: node.items for key, node in _values(matrix, findings).items()}
    for key in (key for key, values in axes.items() if not values):
        findings.error(matrix[key], "needs a list with at least one value")
    if (count := math.prod(map(len, axes.values())) + len(include.items)) > MAX_CELLS:
        findings.error(matrix, f"gives {count:,} cells, and a sweep has at most {MAX_CELLS:,}; use a search")
        return []
    grid = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())] if axes else []
    for rule in exclude.items:
        unwanted = _matching(rule, grid, findings)
        grid = [cell for cell in grid if not any(cell is other for other in unwanted)]
    grid += [_values(extra, findings) for extra in include.items]
    grid = list({sample_key({k: node.plain() for k, node in cell.items()}): cell for cell in grid if cell}.values())
    if not grid and not findings.error_count:
        findings.error(matrix, "leaves no cell to train; write it like matrix: {network.type: [vgg11, resnet18]}")
    further: dict[int, Values] = {id(cell): {} for cell in grid}
    for rule in settings.items:
        if expect_mapping(rule, findings):
            for key, child in rule.without("when", "set").entries.items():
                findings.error(child, f"a rule has 'when' and 'set', not '{key}'")
            for cell in _matching(rule["when"], grid, findings):
                further[id(cell)] |= (changes := _values(rule["set"], findings))
                for key in changes.keys() & cell.keys():
                    findings.error(changes[key], "is an axis of a cell that this rule matches; use exclude and include")
    return [Cell(n, cell, _routed(cell | further[id(cell)])) for n, cell in enumerate(grid, start=1)]


def _values(node: Node, findings: Findings) -> Values:
    values: Values = {}
    for written, child in node.entries.items() if expect_mapping(node, findings) else ():
        key = re.sub(r"^model\.model_desc", "network", written)
        if not all(key.split(".")):
            findings.error(child, "the key has an empty part")
        elif key == "trainer" and child.is_mapping:
            values |= {f"trainer.{name}": value for name, value in child.entries.items()}
        else:
            values[key] = child
    return values


def _matching(rule: Node, cells: list[Values], findings: Findings) -> list[Values]:
    """A rule may give a list of values for a key. One that matches nothing is taken for a mistake."""
    wanted, errors = _values(rule, findings), findings.error_count

    def holds(key: str, cell: Values) -> bool:
        whole, _, part = key.partition(".")
        own = cell.get(key) or (cell[whole][part] if whole in cell else Node())
        return own.given and any(_alike(own.plain(), value.plain()) for value in (wanted[key], *wanted[key].items))

    for key, node in wanted.items():
        if not any(holds(key, cell) for cell in cells):
            seen = dict.fromkeys(cell[key].as_text for cell in cells if key in cell)
            keys = dict.fromkeys(name for cell in cells for name in cell)
            fault = (
                f"no cell has this value{suggestion(node.as_text, seen)}"
                if seen
                else f"no cell has this key{suggestion(key, keys)}"
            )
            findings.error(node, fault)
    if not wanted and findings.error_count == errors:
        findings.error(rule, "needs keys and values, to say which cells are meant")
    return [cell for cell in cells if wanted and all(holds(key, cell) for key in wanted)]


def _alike(left: Any, right: Any) -> bool:
    return left.lower() == right.lower() if isinstance(left, str) and isinstance(right, str) else same(left, right)


def _routed(values: Values) -> Values:
    """In a search `dataset.x` means the training split. Here that holds only for what concerns training alone."""
    routed = {}
    for key, node in values.items():
        prefix, _, rest = key.partition(".")
        for_all = prefix == "dataset" and rest and rest.partition(".")[0] not in (*DATASET_PARTS, *_TRAINING_KEYS)
        whole = key in ("network", "dataset") and isinstance(node.value, str)
        routed[f"dataset.common.{rest}" if for_all else key] = Node({"type": node}, node.origin) if whole else node
    return routed
