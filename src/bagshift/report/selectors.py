"""The selectors of a stored audit, as values that need none of the user's code or files."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from bagshift.core.errors import InputError
from bagshift.selection import parser
from bagshift.selection.base import SELECTORS, Selector
from bagshift.selection.composed import Matched, Mean, Repeated, Union
from bagshift.selection.sampled import Budget, Evidence, Keep, Reference
from bagshift.selection.sampler import Sampler
from bagshift.selection.spatial import Components, Core, Even, Slides, Stripe, Window
from bagshift.selection.views import Rows

REFERENCE = "reference"
CAP_CHECK = "uncapped"
MIN_CURVE_LENGTH = 3
SELF_CONTAINED = (Reference, Keep, Budget, Evidence, Window, Stripe, Core, Even, Components, Slides)
"""The selectors whose construction imports nothing and reads no file."""
EVIDENCE_DESCRIPTIONS = {
    "positive": "one image that shows the diagnosis",
    "negative": "one image that does not show the diagnosis",
    "random": "one labelled image at random",
}
FAMILY_DESCRIPTIONS = {
    "covered": "the patches that the other tool also covers",
    "adaptive": "the stopping rule",
}


@dataclass(frozen=True)
class UnresolvedSelector(Selector):
    """A selector that depends on the user's code or files, known only by its expression."""

    expression: str

    def draw(self, sampler: Sampler, draws: Sequence[str]) -> list[Rows]:
        raise TypeError(f"{self} is unresolved, so it cannot draw views.")

    def __str__(self) -> str:
        return self.expression


def get_family(expression: str) -> str:
    """Return the name of the outermost selector in `expression`."""
    return expression.partition("(")[0]


@cache
def parse_stored(expression: str) -> Selector:
    """Return the selector of a stored expression. External parts are `UnresolvedSelector`s."""
    name, _, arguments = expression.removesuffix(")").partition("(")
    selector_class = SELECTORS.get(name)
    with suppress(InputError):  # A stored selector may exceed this release's limits.
        if selector_class in SELF_CONTAINED:
            return parser.selector(expression)
        if selector_class is Matched:
            return Matched(parse_stored(arguments))
        if selector_class is Union or selector_class is Mean:
            inner, _, repeats = arguments.rpartition(", ")
            return selector_class.from_arguments(parse_stored(inner), int(repeats))
    return UnresolvedSelector(expression)


def describe_selector(expression: str, patch_noun: str) -> str:
    """Return a noun phrase for what a selector selects, or else its expression."""
    match parse_stored(expression):
        case Reference():
            return f"all {patch_noun}"
        case Keep(fraction):
            return f"a random {fraction * 100:g}% of the {patch_noun}"
        case Budget(1):
            return f"one of the {patch_noun} at random"
        case Budget(size):
            return f"{size} random {patch_noun}"
        case Even(size):
            return f"{size} evenly spaced {patch_noun}"
        case Window(size) | Union(Window(size), 1):
            return f"one {size}-patch window"
        case Stripe(size):
            return f"one {size}-patch stripe"
        case Core(millimetres):
            return f"one {millimetres} mm core"
        case Components(1):
            return "the largest tissue component"
        case Components(count):
            return f"the {count} largest tissue components"
        case Slides(count):
            return f"{'one' if count == 1 else count} of a patient's slides"
        case Union(Window(size), repeats):
            return f"the union of {repeats} windows of {size} patches"
        case Mean(Window(size), repeats):
            return f"the mean prediction of {repeats} windows of {size} patches"
        case Evidence(kind):
            return EVIDENCE_DESCRIPTIONS[kind]
        case Matched(inner):
            return f"as many random {patch_noun} as {describe_selector(str(inner), patch_noun)}"
    return FAMILY_DESCRIPTIONS.get(get_family(expression), expression)


def is_spatial(expression: str) -> bool:
    """Return whether the selector, or a nested one, is registered as needing coordinates."""
    names = (get_family(str(node)) for node in parse_stored(expression).walk())
    return any(name in SELECTORS and SELECTORS[name].spatial for name in names)


def find_curves(expressions: Iterable[str]) -> list[dict[int, str]]:
    """Return each series of selectors that differ only in a count K, keyed by K."""
    series: dict[tuple[str, Selector | None], dict[int, str]] = defaultdict(dict)
    for expression in expressions:
        match parse_stored(expression):
            case Repeated(inner, repeats):
                series[get_family(expression), inner][repeats] = expression
            case Components(count):
                series[get_family(expression), None][count] = expression
    long_series = (curve for curve in series.values() if len(curve) >= MIN_CURVE_LENGTH)
    return [dict(sorted(curve.items())) for curve in long_series]


def find_size_series(expressions: Iterable[str]) -> dict[str, list[str]]:
    """Return the selectors that have a size, by family. Empty unless some family has several."""
    series = defaultdict(list)
    for expression in expressions:
        match parse_stored(expression):
            case Union(inner):
                series[f"union({inner}, K)"].append(expression)
            case (
                Budget() | Keep() | Even() | Window() | Stripe() | Core() | Components() | Slides()
            ):
                series[get_family(expression)].append(expression)
    return series if any(len(members) > 1 for members in series.values()) else {}


def choose_main_selectors(controls: Mapping[str, str], gated: Collection[str]) -> list[str]:
    """Return the selectors, other than the reference, that are `gated` or that no curve shows.

    Args:
        controls: For every selector its count-matched control, or "".
        gated: The selectors of the gates.
    """
    on_curves = {
        selector
        for curve in find_curves(controls)
        for count, selector in curve.items()
        if selector not in gated and (get_family(selector), count) != ("components", min(curve))
    }
    hidden = on_curves | {controls[selector] for selector in on_curves}
    hidden -= {control for selector, control in controls.items() if selector not in hidden}
    others = [selector for selector in controls if selector != REFERENCE]
    return [selector for selector in others if selector not in hidden] or others


def get_window_size(expression: str) -> int | None:
    """Return N for window(N), and None for any other selector."""
    selector = parse_stored(expression)
    return selector.size if isinstance(selector, Window) else None


def to_mean(union: str) -> str:
    """Return the selector that averages the predictions of the draws that `union` joins."""
    return Mean.name + union.removeprefix(Union.name)


def get_inner(expression: str) -> str:
    """Return S for union(S, K) or mean(S, K), and `expression` for any other selector."""
    selector = parse_stored(expression)
    return str(selector.inner) if isinstance(selector, Repeated) else expression
