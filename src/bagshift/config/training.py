"""Training settings and objectives. This module imports no torch, so validation is fast."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from bagshift.config.keywords import KeywordSettings
from bagshift.core.errors import InputError, format_names, suggest_name
from bagshift.core.parameters import Parameter
from bagshift.core.settings import Settings
from bagshift.selection.base import Selector
from bagshift.selection.parser import SELECTORS

OBJECTIVE_BASES = ("reference", "deletion", "matched", "worst")
OBJECTIVE_TERMS = ("cvar", "teacher")
MIN_GROUPED_BATCH_SIZE = 8
FINE_TUNED, ORIGINAL = "fine-tuned", "original"
"""In a study with `train.init_checkpoint`, the names of its runs and of that checkpoint."""

ObjectiveName = Annotated[str, AfterValidator(lambda expression: str(Objective.parse(expression)))]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


class CVaR(Settings):
    """The `+cvar` term: the mean regret of the worst `share` of (environment, policy) groups."""

    weight: PositiveFloat = Field(default=0.5, description="The weight of the +cvar term.")
    share: float = Field(
        default=0.5, gt=0, le=1, description="The fraction of the groups that +cvar averages."
    )
    environment: str | None = Field(
        default=None, description="A column, such as the site, whose values are groups in +cvar."
    )


class Teacher(Settings):
    """The `+teacher` term: divergence from an exponential moving average of the model."""

    weight: PositiveFloat = Field(default=0.5, description="The weight of the +teacher term.")
    decay: float = Field(
        default=0.99, gt=0, lt=1, description="The decay of the teacher's moving average."
    )


class TrainingConfig(KeywordSettings):
    """The hyperparameters that all runs of a study share, unless a sweep overrides them."""

    epochs: PositiveInt = Field(
        default=20, description="The number of epochs. The best one on validation slides is kept."
    )
    batch_size: PositiveInt = Field(default=1, description="The number of slides in a step.")
    learning_rate: PositiveFloat = Field(default=1e-4, description="AdamW's learning rate.")
    weight_decay: float = Field(default=1e-4, ge=0, description="AdamW's weight decay.")
    hidden: PositiveInt = Field(default=512, description="A new model's embedding dimension.")
    attention: PositiveInt = Field(default=256, description="A new model's attention dimension.")
    dropout: float = Field(
        default=0.0, ge=0, lt=1, description="The dropout rate of a built-in architecture."
    )
    class_weights: bool = Field(
        default=False, description="Weight each class by the inverse of its frequency."
    )
    temperature: PositiveFloat = Field(
        default=0.07, description="For retrieval, the temperature of the contrastive loss."
    )
    precision: Literal["float32", "bfloat16"] = Field(
        default="float32", description="With bfloat16, training uses mixed precision."
    )
    threads: PositiveInt = Field(
        default=1, description="Torch's CPU threads, on which the weights' last bits depend."
    )
    cvar: CVaR = Field(
        default=CVaR(), description="The `weight`, `share` and `environment` of the +cvar term."
    )
    teacher: Teacher = Field(
        default=Teacher(), description="The `weight` and `decay` of the +teacher term."
    )


class TrainingSettings(TrainingConfig):
    """The settings of `train`, which is one run."""

    objective: ObjectiveName = Field(
        default="matched",
        description="reference, deletion, matched or worst. The last two take +cvar, +teacher, "
        "and -NAME to hold a kind of selector out.",
    )
    alpha: PositiveFloat = Field(
        default=1.0, description="The weight of the selectors' loss, against 1 for whole bags."
    )
    seed: Seed = Field(default=0, description="The random seed.")
    cap: PositiveInt | None = Field(default=None, description="The most patches in a bag.")
    report_embeddings: Path | None = Field(
        default=None, description="To train for retrieval, an .npz file of one vector a slide."
    )


@dataclass(frozen=True)
class Objective:
    """An objective: a base, then `+term` per loss term and `-selector` per held-out policy."""

    base: str
    terms: tuple[str, ...] = ()
    held_out: tuple[str, ...] = ()

    @classmethod
    def parse(cls, expression: str) -> Objective:
        """Parse an expression such as "matched+cvar-window". Raise `InputError` if invalid."""
        base, *modifiers = re.split(r"(?=[+-])", expression.replace(" ", ""))
        terms = sorted({modifier[1:] for modifier in modifiers if modifier[0] == "+"})
        held_out = sorted({modifier[1:] for modifier in modifiers if modifier[0] == "-"})
        for names, valid_names in (
            ([base], OBJECTIVE_BASES),
            (terms, OBJECTIVE_TERMS),
            (held_out, tuple(SELECTORS)),
        ):
            for name in (name for name in names if name not in valid_names):
                raise InputError(
                    f"Unknown {name!r} in {expression!r}. {suggest_name(name, valid_names)}"
                )
        objective = cls(base, tuple(terms), tuple(held_out))
        if modifiers and not objective.uses_policies:
            raise InputError(f"In {expression!r}: only matched and worst take a + or a -.")
        return objective

    @property
    def uses_policies(self) -> bool:
        return self.base in ("matched", "worst")

    @property
    def compares_groups(self) -> bool:
        return self.base == "worst" or "cvar" in self.terms

    @property
    def rank(self) -> tuple[int, int, str]:
        """A sort key that puts simpler objectives first, starting with `reference`."""
        return len(self.terms) + len(self.held_out), OBJECTIVE_BASES.index(self.base), str(self)

    def __str__(self) -> str:
        return "-".join(["+".join([self.base, *self.terms]), *self.held_out])


def find_training_conflicts(
    objective: Objective, policies: Sequence[Selector], batch_size: int, is_retrieval: bool
) -> Iterator[str]:
    """Yield each reason why `objective` cannot be trained with these settings."""
    if objective.compares_groups and batch_size < MIN_GROUPED_BATCH_SIZE:
        yield (
            f"{objective} compares group means, so {Parameter('batch_size')} must be at least "
            f"{MIN_GROUPED_BATCH_SIZE}."
        )
    if is_retrieval and batch_size < 2:
        yield f"Retrieval contrasts cases, so {Parameter('batch_size')} must be at least 2."
    if is_retrieval and "teacher" in objective.terms:
        yield "The teacher term needs class probabilities, which retrieval lacks."
    if any(policy.uses("evidence", "mean", "adaptive") for policy in policies):
        yield "The selectors evidence(), mean() and adaptive() are for audits, not for training."
    names = objective.held_out
    names_exist = all(any(policy.uses(name) for policy in policies) for name in names)
    if names and (not names_exist or all(policy.uses(*names) for policy in policies)):
        yield (
            f"{objective} may hold out some, but not all, of the policies "
            f"{format_names(policies, 20)}."
        )
    if objective.uses_policies and not policies:
        yield f"{objective} needs at least one selector."


@dataclass(frozen=True)
class Configuration:
    """One arm of a study, which has one run per seed."""

    architecture: str
    objective: Objective
    alpha: float = 0.0
    settings: tuple[tuple[str, Any], ...] = ()
    """The `TrainingConfig` fields that the sweep overrides, with their values."""

    @property
    def without_settings(self) -> Self:
        return replace(self, settings=())

    def __str__(self) -> str:
        alpha_text = f" α={self.alpha:g}" if self.objective.uses_policies else ""
        settings_text = "".join(f" {name}={value}" for name, value in self.settings)
        return f"{self.architecture} {self.objective}{alpha_text}{settings_text}"
