"""A stopping rule: its evidence limits, what they were calibrated for, and its files."""

from __future__ import annotations  # `inspect.signature` cannot evaluate TYPE_CHECKING imports.

from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from bagshift.config.early_exit import Risk
from bagshift.core.atomic_io import check_format_version, read_json, write_json
from bagshift.core.errors import InputError
from bagshift.core.hashing import hash_json
from bagshift.core.output_directory import OutputDirectory, recover_directory
from bagshift.core.parameters import Parameter
from bagshift.core.settings import Settings
from bagshift.data.bag import Bag
from bagshift.data.feature_spec import FeatureSpec
from bagshift.data.provenance import Provenance
from bagshift.early_exit.conformal import AnswerRates
from bagshift.early_exit.input_range import InputRange
from bagshift.migrations import upgrade_rule
from bagshift.models.fingerprint import CodeFingerprint, ModelFingerprint
from bagshift.stats.sample import Floats
from bagshift.tasks.base import Task
from bagshift.tasks.decision_rule import DecisionRule

FORMAT_VERSION = 2
"""It also covers the reading order, the rounds and the evidence, which give a limit its meaning."""
RULE_FILE = "rule.json"
FILE_TYPE = "stopping rule"
AUDIT_ADVICE = "Audit the rule on test slides before relying on it."
"""The end of a note, which an approved rule has followed."""
RECALIBRATE = "or calibrate again."
ID_FIELDS = (
    *("risk", "decisions", "limits", "view", "smallest_view", "output", "task_settings"),
    *("input_range", "order", "priority", "cap"),
)

type Limits = tuple[NonNegativeFloat | None, ...]
type ReadingOrder = Literal["even", "shuffled"]


class PriorityRecord(Settings):
    """Identifies the source of a priority order."""

    kind: Literal["function", "tables"]
    name: str
    """The function's name, or the tables' column `model`. Empty for tables without one."""
    code: CodeFingerprint | None = None
    arguments: str = ""
    """A hash of the numbers and weights that are bound to the function."""

    def differs_from(self, other: PriorityRecord) -> bool:
        if self.code and other.code and self.code.differs_from(other.code):
            return True
        return (self.kind, self.name, self.arguments) != (other.kind, other.name, other.arguments)

    def __str__(self) -> str:
        if self.kind == "function":
            return f"the function {self.name}"
        return f"the tables of {self.name!r}" if self.name else "tables that name no model"


class Rule(Settings):
    """A stopping rule for early-exit inference. `bagshift.calibrate` returns one."""

    risk: Risk
    """The bound on how often its answer differs from each whole-slide decision."""
    decisions: tuple[str, ...]
    """Their names, in the order of their indices."""
    patients: tuple[int, ...]
    """For each decision, the number of calibration patients who had it on a whole slide."""
    limits: Limits
    """For each decision, the evidence above which it is ruled out. None if it never is."""
    saving: float
    """All patches over patches read, on the calibration slides."""
    notes: tuple[str, ...] = ()
    """What calibration assumed or lacked."""

    view: str | None = None
    """The selector, in a rule for a fixed view."""
    smallest_view: PositiveInt = 1
    """It answers no view with fewer patches, since calibration saw none."""
    among_answers: AnswerRates | None = None
    """For a fixed view, the fraction that it answered in calibration, and the error among those."""

    model: ModelFingerprint
    """The model that it was calibrated for."""
    output: int | None = None
    """Which of that model's outputs it is for, if only one."""
    task: str
    """The kind of task."""
    task_settings: dict[str, Any]
    """The task's classes and threshold."""
    feature_spec: FeatureSpec
    """The encoder, dimension, patch size and stride of the calibration slides."""
    input_range: InputRange | None = None
    """Their patch counts and feature scales. A bag far outside these gets no early answer."""
    order: ReadingOrder = "even"
    """The reading order. It is shuffled if the calibration slides had no coordinates."""
    priority: PriorityRecord | None = None
    """What scored the patches, if they are read by descending score. `order` then breaks ties."""
    saving_without_priority: float | None = None
    """The `saving` of a rule for the same slides and risk that uses `order` alone."""
    bag: Literal["slide", "patient"] = "slide"
    """What one bag holds."""
    cap: PositiveInt | None = None
    """The most patches that count as the whole slide."""
    simulated: bool = False
    """Whether the calibration slides were simulated."""

    other_risks: dict[float, Limits] = Field(default_factory=dict)
    """The limits that the same slides give at other risks, for an audit's figure."""
    provenance: Provenance = Field(default_factory=Provenance, exclude=True)
    """Hashes of the calibration slides and patients. They are saved beside `rule.json`."""

    @model_validator(mode="after")
    def _validate_lengths(self) -> Self:
        per_decision = (self.limits, self.patients, *self.other_risks.values())
        if any(len(values) != len(self.decisions) for values in per_decision):
            raise ValueError("it needs one limit for each decision.")
        return self

    @property
    def n_features(self) -> int:
        """The dimension of a patch's features."""
        return self.feature_spec.feature_dim

    @property
    def extraction(self) -> dict[str, Any] | None:
        """The encoder and the tiling, if the features recorded them."""
        return self.feature_spec.extraction

    @property
    def decision_rule(self) -> DecisionRule:
        """How the model's outputs become decisions."""
        return DecisionRule.from_dict(self.task, self.task_settings)

    @property
    def id(self) -> str:
        """A hash of what determines its answers. `monitor` never pools rules whose ids differ."""
        fields: Any = dict.fromkeys(ID_FIELDS, True)
        content = self.model_dump(mode="json", include=fields | {"model": {"weights", "probe"}})
        return hash_json(content)[:12]

    def save(self, folder: str | Path) -> Path:
        """Write `rule.json` and its provenance file, and return the directory.

        Args:
            folder: the directory. An earlier rule for the same model is replaced.

        Raises:
            InputError: if the directory holds another model's rule, or another kind of result.
        """
        directory = Path(folder).expanduser()
        with OutputDirectory(directory, "rule").stage(last=RULE_FILE) as staging:
            if (directory / RULE_FILE).exists():
                existing = Rule.load(directory).model
                if existing.describe_difference(self.model):
                    raise InputError(
                        f"{directory} holds the rule of another model ({existing.name}). Choose "
                        "another directory, or delete that one."
                    )
            write_rule(self, staging)
        return Path(folder)

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        """Return the rule that was saved in the directory `folder`.

        Raises:
            InputError: if it holds no rule, a damaged one, or one from a later release.
        """
        path = Path(folder).expanduser()
        if path.suffix != ".json" or path.is_dir():
            path = recover_directory(path) / RULE_FILE
        advice = "Give the directory that `bagshift calibrate` wrote."
        try:
            content = read_json(path)
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot read a stopping rule from {path} ({error}). {advice}"
            ) from error
        if not isinstance(content, dict) or content.pop("bagshift", None) != FILE_TYPE:
            raise InputError(f"{path} is not a stopping rule. {advice}")
        check_format_version(content.get("format"), FORMAT_VERSION, path)
        fields = upgrade_rule(content, path.parent)
        return cls.parse(fields, source=f"{path} is damaged, so calibrate again")

    def limits_at(self, risk: float | None = None) -> Floats:
        """Return the limits at its own risk or at one of `other_risks`, with infinity for None."""
        limits = self.limits if risk in (None, self.risk) else self.other_risks[risk]
        return np.array([np.inf if limit is None else limit for limit in limits])

    def check_model(self, fingerprint: ModelFingerprint) -> None:
        """Raise an `InputError` unless `fingerprint` is that of the calibrated model."""
        if difference := self.model.describe_difference(fingerprint):
            raise InputError(
                f"The rule was calibrated for {self.model.name}, and this model "
                f"({fingerprint.name}) has {difference}. Give that model alone, with the same "
                f"{Parameter('output')} and {Parameter('ensemble', True)}, {RECALIBRATE}"
            )

    def check_task(self, task: Task) -> None:
        """Raise an `InputError` if `task` decides otherwise than in calibration."""
        if difference := self.decision_rule.describe_difference(DecisionRule(task)):
            raise InputError(f"The rule was calibrated for {difference}, {RECALIBRATE}")

    def check_priority(self, priority: PriorityRecord | None) -> None:
        """Raise an `InputError` unless `priority` is the calibration's, or neither has one."""
        if self.priority is None:
            if priority is not None:
                raise InputError(
                    f"The rule was calibrated without {Parameter('priority')}. Leave it out, "
                    f"{RECALIBRATE}"
                )
        elif priority is None:
            raise InputError(
                f"The rule reads in the order of {self.priority}. Give that as "
                f"{Parameter('priority')}."
            )
        elif priority.differs_from(self.priority):
            is_edited = str(priority) == str(self.priority)
            difference = "whose source code has changed" if is_edited else f"not of {priority}"
            raise InputError(
                f"The rule reads in the order of {self.priority}, {difference}. Give the "
                f"calibration's {Parameter('priority')}, {RECALIBRATE}"
            )

    def check_bag(self, bag: Bag) -> None:
        """Raise an `InputError` if `bag` is recorded to be of another kind than in calibration."""
        difference = FeatureSpec.from_bag(bag).describe_rule_difference(self.feature_spec)
        if difference := difference or _describe_overlap(bag.extraction, self.extraction):
            raise InputError(
                f"Slide {bag.id!r} has another encoder or tiling than the rule's calibration "
                f"slides ({difference}). Extract both in the same way, {RECALIBRATE}"
            )
        if self.order == "even" and self.view is None and bag.coords is None:
            raise InputError(
                f"Slide {bag.id!r} has no coordinates, and the rule reads evenly over the tissue. "
                "Use feature files that hold them, or calibrate on files without."
            )
        if self.bag != ("slide" if bag.parts is None else "patient"):
            raise InputError(
                f"The rule was calibrated with one bag for each {self.bag}, and {bag.id!r} is not "
                f"such a bag. Load the cohort with {Parameter('bag', self.bag)}, {RECALIBRATE}"
            )

    def __str__(self) -> str:
        unit = "views of the calibration slides" if self.view else "calibration slides"
        unit = f"simulated {unit}" if self.simulated else unit
        counts = zip(self.decisions, self.patients, strict=True)
        lines = [
            f"A stopping rule for {self.model.name}{f' on {self.view}' if self.view else ''}. For "
            f"each whole-slide decision, it answers otherwise in at most {100 * self.risk:g}% of "
            "new patients like the calibration ones.",
            f"Calibration patients: {', '.join(f'{n:,} decided {name!r}' for name, n in counts)}.",
        ]
        if (rates := self.among_answers) is None:
            lines.append(f"On the {unit} it read {self.saving:.3g} times fewer patches.")
        elif rates.answered:
            lines.append(
                f"It answered {rates.answered:.0%} of the {unit}, and {rates.error:.1%} of those "
                f"answers differed (at most {rates.bound:.1%}, with 95% confidence)."
            )
        return "\n".join(filter(None, [*lines, self.describe_priority(), *self.notes]))

    __repr__ = __str__

    def describe_priority(self) -> str:
        """Return what the priority saves and how much it may cost, or "" if there is none."""
        if (baseline := self.saving_without_priority) is None:
            return ""
        text = f"It reads in the order of {self.priority}. Without that, it saves {baseline:.3g}×"
        if baseline >= self.saving:
            return f"{text}, so calibrate without a priority."
        return (
            f"{text}. The saving omits the cost of scoring every patch, which pays only if a score "
            f"costs less than {1 / baseline - 1 / self.saving:.1%} of encoding a patch."
        )


def _describe_overlap(actual: dict[str, Any] | None, expected: dict[str, Any] | None) -> str:
    """Compare the overlap of two records that state a tiling. They omit an overlap of 0."""
    if not (actual and expected and "patch_px" in actual.keys() & expected.keys()):
        return ""
    overlaps = [record.get("overlap", 0) for record in (actual, expected)]
    return "overlap={}, not {}".format(*overlaps) if overlaps[0] != overlaps[1] else ""


def write_rule(rule: Rule, directory: Path) -> None:
    """Write the files of `rule` into a staging `directory`."""
    header = {"bagshift": FILE_TYPE, "format": FORMAT_VERSION}
    provenance = {"provenance": rule.provenance.write_sidecar(directory)}
    write_json(directory / RULE_FILE, header | rule.model_dump(mode="json") | provenance)
