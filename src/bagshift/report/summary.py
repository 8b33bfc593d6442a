"""The summary at the top of the page, which is also what terminals and notebooks show."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from bagshift.core.errors import format_count
from bagshift.report.audit_index import FLIP_RATE, IndexedAudit
from bagshift.report.formatting import (
    Row,
    capitalize_first,
    format_patch_count,
    format_percent,
    is_missing,
    join_words,
)
from bagshift.report.sections import Headline, build_headlines
from bagshift.report.sections.answer import (
    describe_flipped_draws,
    get_flip_noun,
    get_flip_rate,
    list_caveats,
)
from bagshift.report.sections.plan import is_plan
from bagshift.report.selectors import REFERENCE
from bagshift.report.tables import (
    BLANK,
    CHANGE,
    INTERVAL_SUFFIX,
    Cell,
    Number,
    ReportTable,
    make_change_cell,
)

MAX_SELECTORS = 8


@dataclass(frozen=True)
class ReportSummary:
    """The headlines, and the numbers that they are based on.

    Attributes:
        title: The kind of report.
        question: The page's heading.
        subject: A description of the models and the cohort.
        simulated: Whether the data is simulated.
        headlines: The headlines, starting with the answer.
        table: One row per selector, whose expression is in the first column.
        descriptions: For each row, a description of its selector.
        changes: For each row, the change to draw as a bar, or None.
        caveats: The limitations of the numbers.
        selectors: All selector expressions, which the page formats as code and defines.
        nouns: The words for a bag and for its members.
    """

    title: str
    question: str
    subject: str
    simulated: bool
    headlines: list[Headline]
    table: ReportTable
    descriptions: list[str]
    changes: list[Row | None]
    caveats: list[str]
    selectors: Sequence[str] = ()
    nouns: tuple[str, str] = ("slide", "patches")

    @classmethod
    def from_audit(cls, audit: IndexedAudit) -> Self:
        deployed = audit.deployed
        selectors = [REFERENCE, *deployed.select_largest_changes(MAX_SELECTORS)]
        note = f"Only the {MAX_SELECTORS} largest changes." * (
            len(selectors) <= len(deployed.restricted)
        )
        rows = (
            [_make_row(deployed, selector) for selector in selectors] if deployed.restricted else []
        )
        study = audit.metadata.study
        return cls(
            f"Study “{study.name}”" + f", cohort {study.cohort}" * (audit.cohort_kind != "test")
            if study
            else "Audit",
            f"How few {audit.patch_noun} are enough?"
            if is_plan(audit)
            else f"Does it matter which {audit.patch_noun} the model sees?",
            describe_subject(audit),
            audit.simulated,
            build_headlines(audit),
            ReportTable("summary", "At a glance", note, rows),
            [
                capitalize_first(deployed.describe(selector, with_size=True))
                for selector in selectors
            ],
            [
                None
                if selector == REFERENCE or deployed.is_single_slide
                else deployed.get_change(selector)
                for selector in selectors
            ],
            list_caveats(audit),
            list(audit.selectors),
            (audit.bag_noun, audit.patch_noun),
        )


def describe_subject(audit: IndexedAudit) -> str:
    """Describe the models and the cohort that the answer refers to."""
    seed_count, fold_count = len(audit.seeds), len(audit.folds)
    names = join_words(audit.configurations) if audit.selected_runs else ", ".join(audit.seeds[:3])
    if has_one_candidate := len(audit.candidates) == 1:
        models = (
            f"The candidate{'s' * (fold_count > 1)} for deployment: {names}, {audit.candidates[0]}"
        )
    elif fold_count > 1:
        models = (
            f"The mean of {format_count(seed_count, 'seed')}"
            if seed_count > 1
            else "One model per fold"
        )
        models += f": {names}" * bool(audit.selected_runs)
    elif seed_count > 1:
        models = f"The mean of {seed_count} models: {names}" + ", …" * (
            seed_count > 3 and not audit.selected_runs
        )
    else:
        models = "One model" + f": {names}" * (names != "model")
    if fold_count > 1:
        models += (
            f", pooled over {fold_count} {'folds or hospitals' if audit.task.groups else 'folds'}"
        )
    text = (
        f"{models}. "
        f"{describe_cohort(audit, f'{audit.cohort_kind} ' if audit.selected_runs else '')}."
    )
    if isinstance(threshold := audit.task.threshold, float):
        thresholds = {model.threshold for model in audit.metadata.models}
        is_shared = len(thresholds) == 1 or (has_one_candidate and fold_count == 1)
        text += (
            f" Its threshold is {threshold:.3g}."
            if is_shared
            else " Each model has its own threshold."
        )
    return text


def describe_cohort(audit: IndexedAudit, adjective: str = "") -> str:
    """Return the slide and patient counts, stating if the patients are unknown."""
    slides = format_count(audit.metadata.slide_count, adjective + audit.bag_noun)
    if audit.is_single_slide or audit.bag_noun == "patient":
        return slides
    if not audit.metadata.patients_known:
        return f"{slides} (each counted as one patient)"
    return f"{slides} from {format_count(audit.metadata.patient_count, 'patient')}"


def _make_row(audit: IndexedAudit, selector: str) -> dict[str, Cell]:
    scale, is_reference = audit.main_metric, selector == REFERENCE
    row: dict[str, Cell] = {"Selector": selector}
    row[audit.patch_noun.title()] = Number(
        format_patch_count(audit.selectors[selector]["mean_patches"])
    )
    if not is_missing(flip_rate := get_flip_rate(audit, selector)):
        frequency = format_percent(flip_rate)
        if audit.is_single_slide:
            frequency = describe_flipped_draws(audit, selector)
        row[capitalize_first(get_flip_noun(audit))] = BLANK if is_reference else Number(frequency)
    level = audit.get_level(selector)
    change = BLANK if is_reference else make_change_cell(scale, audit.get_change(selector), True)
    if not audit.is_label_free:
        row |= {scale.label: Number(scale.format_level(level["mean"], brief=True)), CHANGE: change}
    elif scale != FLIP_RATE:
        row[scale.label + INTERVAL_SUFFIX] = change
    elif audit.has_intervals:
        interval = f"{format_percent(level['low'])} to {format_percent(level['high'])}"
        row["95% CI"] = BLANK if is_reference or is_missing(level["low"]) else Number(interval)
    return row
