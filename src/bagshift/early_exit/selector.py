"""`adaptive(...)`, the selector that applies a stopping rule in an audit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from weakref import WeakKeyDictionary

from bagshift.core.errors import InputError
from bagshift.core.parameters import Parameter
from bagshift.early_exit.coroutines import run_requests
from bagshift.early_exit.priority import Priority
from bagshift.early_exit.reading import Reading, apply_rule, compute_priorities
from bagshift.early_exit.rule import RECALIBRATE, Rule
from bagshift.inference.encoded_slide import ModelSampler
from bagshift.selection.base import Selector, spelled
from bagshift.selection.composed import Matched
from bagshift.selection.sampler import Sampler
from bagshift.selection.views import Rows
from bagshift.stats.sample import Floats

_priorities: WeakKeyDictionary[Sampler, dict[Adaptive, Floats | None]] = WeakKeyDictionary()
"""Several analyses draw from one sampler, and a slide's patches are scored only once."""


@spelled("adaptive")
@dataclass(frozen=True)
class Adaptive(Selector):
    """The patches that a stopping rule reads before it decides.

    Where a rule for a fixed view abstains, the whole slide is read.
    """

    directory: str
    base_directory: Path = field(default_factory=Path.cwd, repr=False)
    """What a relative `directory` is relative to. A worker may have another working directory."""
    priority: Priority | None = field(default=None, repr=False, compare=False)
    """The audit's, from `bind_priority`."""
    reads_model = True

    @property
    def thread_safe(self) -> bool:
        return self.priority is None or self.priority.thread_safe

    @cached_property
    def rule(self) -> Rule:
        return Rule.load(self.files()[0])

    def files(self) -> list[Path]:
        return [self.base_directory / Path(self.directory).expanduser()]

    def check(self, slide_id: str) -> None:
        self.rule  # noqa: B018 (it raises for a missing or damaged file)

    def draw(self, sampler: Sampler, draws: Sequence[str]) -> list[Rows]:
        readings = self.read_slide(sampler, draws)
        return [reading.rows if reading.is_answered else sampler.whole for reading in readings]

    def read_slide(self, sampler: Sampler, draws: Sequence[str]) -> list[Reading]:
        """Check the rule against the task and the bag, and apply it to each draw."""
        if not isinstance(sampler, ModelSampler):
            raise InputError(
                f"{self} depends on a model's outputs, so only an audit can draw it. For one "
                "slide, use bagshift.predict."
            )
        rule, bag = self.rule, sampler.bag
        rule.check_task(sampler.task)
        rule.check_bag(bag)
        if sampler.size != min(len(bag), rule.cap or len(bag)):
            advice = (
                f"Give {Parameter('cap', rule.cap)}"
                if rule.cap
                else f"Leave {Parameter('cap')} out"
            )
            raise InputError(f"{self} was calibrated with another cap. {advice}, {RECALIBRATE}")
        priorities = self.get_priorities(sampler)
        rounds = apply_rule(
            rule, sampler, draws, lambda rows: bag.features[sampler.stored[rows]], priorities
        )
        return run_requests(rounds, sampler.compute_decision_scores)

    def get_priorities(self, sampler: Sampler) -> Floats | None:
        """Return each reference row's priority, or None if the rule has none."""
        by_selector = _priorities.setdefault(sampler, {})
        if self not in by_selector:
            by_selector[self] = compute_priorities(self.rule, self.priority, sampler)
        return by_selector[self]

    @property
    def control(self) -> Selector:
        return Matched(self)


def find_adaptive_selectors(selectors: Iterable[Selector]) -> list[Adaptive]:
    """Return the distinct `adaptive(...)` selectors in `selectors`, at any depth."""
    parts = (part for selector in selectors for part in selector.walk())
    return list(dict.fromkeys(part for part in parts if isinstance(part, Adaptive)))


def bind_priority(selector: Selector, priority: Priority | None) -> Selector:
    """Return an equal selector, in which each rule that was calibrated with a priority has this."""
    if isinstance(selector, Adaptive):
        return replace(selector, priority=priority) if selector.rule.priority else selector
    children = {
        item.name: bind_priority(child, priority)
        for item in fields(selector)
        if isinstance(child := getattr(selector, item.name), Selector)
    }
    return replace(selector, **children) if children else selector
