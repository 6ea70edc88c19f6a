"""Tensors' names as a tree, in which numbered siblings that are alike fold: `layers.{0..31}`.

Siblings fold only if all that lies below them has the same names and kinds, and a label lists
just the numbers that are there. So a fold hides neither an odd layer nor a missing one.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

_STEP = re.compile(r"(?<=[./])(?=.)", re.DOTALL)
_NUMBER = re.compile(r"([0-9]{1,18})")
_MAX_DEPTH = 32  # The rest of a name is one step.
_MAX_NUMBERS = 4  # In one step. Later ones stay as they are.


class Row(NamedTuple):
    depth: int
    label: str
    names: list[str]  # The tensors that it stands for, all of one kind. Empty for a branch.


class _Node(NamedTuple):
    """One or more siblings that are alike."""

    likeness: Hashable
    names: list[str]
    children: dict[tuple[str, Hashable], "_Node"]  # By label and likeness.


def tree_rows(kinds: Mapping[str, Hashable]) -> Iterator[Row]:
    """`kinds` has what must be equal of two tensors for them to fold."""
    paths = [(_STEP.split(name, _MAX_DEPTH), name) for name in kinds]
    return _rows(_branch(paths, 0, kinds), 0)


def _branch(paths: list[tuple[list[str], str]], depth: int, kinds: Mapping[str, Hashable]) -> _Node:
    """Every step but a name's last ends with a separator, so no tensor is also a branch."""
    steps = defaultdict(list)
    for path in paths:
        steps[path[0][depth], len(path[0]) == depth + 1].append(path)
    nodes = [
        (step, _Node((kinds[below[0][1]],), [below[0][1]], {}))
        if is_last
        else (step, _branch(below, depth + 1, kinds))
        for (step, is_last), below in steps.items()
    ]
    children = {(label, node.likeness): node for label, node in _folded(nodes)}
    return _Node(frozenset(children), [], children)


def _folded(nodes: list[tuple[str, _Node]]) -> list[tuple[str, _Node]]:
    """By each number in the labels in turn, from the last."""
    if len(nodes) == 1:
        return nodes
    split = [(_NUMBER.split(label, _MAX_NUMBERS), node) for label, node in nodes]
    for place in reversed(range(1, max((len(parts) for parts, _ in split), default=0), 2)):
        groups = defaultdict(list)
        for parts, node in split:
            others = (len(parts), *parts[:place], *parts[place + 1 :])
            groups[others, node.likeness].append((parts, node))
        split = [_fold(group, place) for group in groups.values()]
    return [("".join(parts), node) for parts, node in split]


def _fold(group: list[tuple[list[str], _Node]], place: int) -> tuple[list[str], _Node]:
    if len(group) == 1:
        return group[0]
    parts, first = group[0]
    for _, node in group[1:]:
        _absorb(first, node)
    numbers = _ranges([each[place] for each, _ in group])
    return [*parts[:place], f"{{{numbers}}}", *parts[place + 1 :]], first


def _absorb(node: _Node, other: _Node) -> None:
    node.names.extend(other.names)
    for key, child in other.children.items():
        _absorb(node.children[key], child)


def _ranges(numbers: list[str]) -> str:
    runs: list[list[str]] = []
    for number in sorted(numbers, key=int):
        if runs and number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][-1])):
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}..{run[-1]}" if run[1:] else run[0] for run in runs)


def _rows(branch: _Node, depth: int) -> Iterator[Row]:
    for (step, _), child in branch.children.items():
        label, node = step, child
        while len(node.children) == 1:  # A branch with one child takes no line of its own.
            (((more, _), node),) = node.children.items()
            label += more
        yield Row(depth, label, node.names)
        yield from _rows(node, depth + 1)
