"""The paper's sets of selectors, and the controls and contrasts of any set."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from bagshift.core.errors import InputError
from bagshift.selection.base import Selector
from bagshift.selection.composed import Composed, Mean, Union
from bagshift.selection.custom import Custom
from bagshift.selection.parser import SelectorSpec, selector
from bagshift.selection.regions import Regions
from bagshift.selection.sampled import Budget, Keep, Reference
from bagshift.selection.spatial import Components, Window

REFERENCE = Reference()
DEFAULT_REPEATS = (1, 2, 3, 5, 10, 20)
DEFAULT_COMPONENT_COUNTS = (1, 2, 3, 5, 10)


def get_default_policies(budget: int = 128, coords: bool = True) -> list[Selector]:
    """Return the paper's four restricted policies, or without `coords` the three non-spatial."""
    return [Keep(0.75), Keep(0.5), Budget(budget), *([Window(budget)] if coords else [])]


def make_aggregation_selectors(
    budget: int, repeats: Iterable[int] = DEFAULT_REPEATS
) -> list[Selector]:
    """Return `union` and `mean` of `window(budget)`, for each count in `repeats`."""
    return [aggregate(Window(budget), count) for count in repeats for aggregate in (Union, Mean)]


def make_component_selectors(counts: Iterable[int] = DEFAULT_COMPONENT_COUNTS) -> list[Selector]:
    return [Components(count) for count in counts]


def deduplicate_selectors(
    specs: Iterable[SelectorSpec], exclusion: Iterable[str] = (), ignore: Iterable[str] = ()
) -> list[Selector]:
    """Return a selector per spec, such that two have the same expression only if they are equal.

    A function that is specified in several ways keeps its first expression, and `custom(name)`
    resolves to the function of that name among `specs`.

    Args:
        specs: expressions, selectors or functions.
        exclusion: annotation groups that `regions()` subtracts.
        ignore: annotation groups that `regions()` ignores.

    Raises:
        InputError: if two different functions have the same name.
    """
    selectors = [selector(spec) for spec in specs]
    first_occurrences: dict[Selector, Selector] = {}
    custom_by_expression: dict[str, Selector] = {}
    for node in (node for root in selectors for node in root.walk()):
        if isinstance(node, Custom) and node.function is not None:
            canonical = first_occurrences.setdefault(node, node)
            if custom_by_expression.setdefault(str(node), canonical) != node:
                raise InputError(f"Two selector functions are both called {node}. Rename one.")

    def resolve_node(node: Selector) -> Selector:
        if isinstance(node, Composed):
            return replace(node, inner=resolve_node(node.inner))
        if isinstance(node, Regions) and (exclusion or ignore):
            return replace(node, exclusion=tuple(exclusion), ignore=tuple(ignore))
        return custom_by_expression.get(str(node), node)

    return list(map(resolve_node, selectors))


def add_reference_and_controls(
    specs: Iterable[SelectorSpec], controls: bool = True
) -> list[Selector]:
    """Return `reference`, then each distinct selector, followed by its control if that is new."""
    requested = deduplicate_selectors(specs)
    selectors: list[Selector] = [REFERENCE]
    for current in requested:
        selectors.append(current)
        if controls and (control := current.control) is not None and control not in requested:
            selectors.append(control)
    return list(dict.fromkeys(selectors))


def list_contrast_pairs(selectors: Sequence[Selector]) -> list[tuple[Selector, Selector]]:
    """Return each (selector, baseline) pair whose two members are both in `selectors`."""
    return [
        (current, baseline)
        for current in selectors
        for baseline in (REFERENCE, current.control, *current.extra_baselines)
        if baseline is not None and baseline in selectors and baseline != current
    ]
