"""Parsing the prediction targets: class labels, regression values, or survival times and events."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bagshift.core.errors import Diagnostics, InputError, format_count, format_names, suggest_name
from bagshift.core.parameters import Parameter
from bagshift.data.tables.labels import (
    BOOLEAN_VALUES,
    find_unknown_labels,
    is_blank,
    map_labels_to_indices,
    normalize_label,
    parse_class_names,
    sort_labels,
    to_label_key,
    unify_label_case,
)
from bagshift.data.tables.numbers import parse_numbers

TASKS = (
    *("classification", "binary", "multiclass", "ordinal"),
    *("regression", "survival", "embedding"),
)
TARGET_COLUMNS = ("label", "survival_time", "survival_event")
PLAIN_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?")
MAX_SPARSE_CLASSES = 20
"""More distinct integer labels than this, with gaps between them, are taken for measurements."""
RELATIVE_TOLERANCE = 1e-6
"""Covers the rounding of a number that was saved as float32."""

OUTCOME_WORDS = {
    **dict.fromkeys(("dead", "deceased", "died", "death", "dead with tumor"), True),
    **dict.fromkeys(("progression", "progressed", "recurred/progressed"), True),
    **dict.fromkeys(("recurrence", "recurred", "relapse", "relapsed"), True),
    **dict.fromkeys(("alive", "living", "alive or dead tumor free"), False),
    **dict.fromkeys(("diseasefree", "disease free", "progressionfree", "progression free"), False),
    **dict.fromkeys(("no recurrence", "no relapse", "no progression", "not recurred"), False),
}
EVENT_WORDS = {
    **OUTCOME_WORDS,
    **dict.fromkeys(("event", "uncensored", "not censored", "observed"), True),
    **dict.fromkeys(("censored", "censor", "no event"), False),
}
"""Whether each word means that the event occurred."""
CENSORED_COLUMN_HINT = re.compile(r"(?<!un)(?<!not.)(?<![a-z])(is)?cens|alive|living|survived")
EVENT_COLUMN_HINT = re.compile(
    r"event|dead|death|deceased|died|status|uncens|not.cens|recur|progress"
)


@dataclass(frozen=True)
class Target:
    """The validated `task`, `classes` and `ordinal` parameters of a cohort."""

    task: str | None
    classes: tuple[str, ...] | None
    ordinal: bool

    @classmethod
    def from_options(
        cls,
        task: str | None,
        classes: str | Iterable[object] | None,
        ordinal: bool,
        has_times: bool,
    ) -> Target:
        """Validate the parameters. `has_times` is whether times or events were given.

        Raises:
            InputError: if `task` is unknown, or conflicts with another argument.
        """
        name = ("survival" if has_times else None) if task is None else str(task).strip().casefold()
        if name is not None and name not in TASKS:
            raise InputError(f"{task!r} is not a task. {suggest_name(name, TASKS)}", "task")
        if has_times and name != "survival":
            raise InputError(
                f"Times and events are for {Parameter('task', 'survival')}, not for {name}."
            )
        if name in ("regression", "survival") and (classes is not None or ordinal):
            raise InputError(
                f"{Parameter('task', name)} has no classes. Omit {Parameter('classes')} and "
                f"{Parameter('ordinal', True)}."
            )
        return cls(name, parse_class_names(classes), ordinal or name == "ordinal")


def parse_targets(
    rows: pd.DataFrame,
    target: Target,
    table_name: str,
    diagnostics: Diagnostics,
    *,
    flag_column: str = "",
    censored: bool = False,
    skip_other_classes: bool = False,
    skip_missing: bool = False,
) -> pd.DataFrame:
    """Return the rows that have a target, with `TARGET_COLUMNS` converted from text.

    Args:
        rows: a manifest's rows.
        target: the task and its classes.
        table_name: the table's name in messages.
        diagnostics: receives invalid values as problems, and dropped rows as notes.
        flag_column: the user's name for the column `survival_event`.
        censored: whether 1 in that column means censored, and not that the event occurred.
        skip_other_classes: drop the rows whose label is not in `target.classes`.
        skip_missing: drop the rows whose survival time is negative.

    Raises:
        InputError: if no row has a target for the task.
    """
    columns = [column for column in TARGET_COLUMNS if column in rows]
    if not columns:
        return rows
    is_survival = "survival_time" in rows
    if (target.task == "survival") != is_survival:
        raise InputError(
            f"{table_name} has no targets for {Parameter('task', target.task)}. Give "
            f"{Parameter('labels')} too."
        )
    is_missing = pd.DataFrame(
        {column: is_blank(rows[column], target.classes) for column in columns}
    )
    if is_survival:
        flags = rows["survival_event"][~is_missing["survival_time"]]
        if is_blank(flags).any() and flags[~is_blank(flags)].nunique() == 1:
            diagnostics.problems.append(
                f"{table_name}: {flag_column!r} holds one value and blanks, so a blank may mean "
                "its opposite. Write 1 or 0 for each patient, or delete the rows that are "
                "unknown."
            )
    reason = "without a survival time or event" if is_survival else "without a label"
    rows = _drop_rows(rows, is_missing.any(axis=1), reason, table_name, diagnostics)
    if target.task == "regression":
        return rows.assign(label=_parse_numeric_column(rows, "label", table_name, diagnostics))
    if not is_survival:
        return _parse_class_labels(rows, target, skip_other_classes, table_name, diagnostics)
    times = _parse_numeric_column(rows, "survival_time", table_name, diagnostics)
    events = _parse_events(rows["survival_event"], flag_column, censored, table_name, diagnostics)
    rows = rows.assign(survival_time=times, survival_event=events)
    if skip_missing:
        return _drop_rows(rows, times < 0, "with a negative survival time", table_name, diagnostics)
    if (times < 0).any():
        diagnostics.problems.append(
            f"{table_name}: the survival time of {format_names(rows['slide_id'][times < 0])} is "
            f"negative. Correct it, or skip such slides with {Parameter('skip_missing', True)}."
        )
    return rows


def find_contradicted_targets(targets: pd.Series, cells: pd.Series) -> pd.Series:
    """Return a mask of the non-missing `cells` that differ from the parsed `targets`.

    The decimal mark, or the direction of a survival flag, is the one that agrees best.
    """
    cells = cells[~is_blank(cells)]
    targets = targets[cells.index]
    if targets.name == "survival_event":
        valid, invalid = list[pd.Series](), list[pd.Series]()
        for censored in (False, True):
            events = _parse_events(
                cells, str(cells.name), censored, "", diagnostics := Diagnostics()
            )
            (invalid if diagnostics.problems else valid).append(events == targets)
        agreements = valid or invalid
    elif pd.api.types.is_float_dtype(targets):
        errors = [(parse_numbers(cells, decimal_mark) - targets).abs() for decimal_mark in ".,"]
        agreements = [error <= RELATIVE_TOLERANCE * targets.abs() for error in errors]
    else:
        agreements = [cells.map(to_label_key) == targets.map(to_label_key)]
    return ~max(agreements, key=sum)


def _drop_rows(
    rows: pd.DataFrame, mask: pd.Series, reason: str, table_name: str, diagnostics: Diagnostics
) -> pd.DataFrame:
    if mask.any():
        slide_ids = format_names(rows["slide_id"][mask])
        summary = f"{format_count(mask.sum(), 'slide')} {reason}: {slide_ids}."
        if mask.all():
            raise InputError(f"{table_name} has only {summary} Check which columns are used.")
        diagnostics.notes.append(f"Left out {summary}")
    return rows[~mask]


def _parse_class_labels(
    rows: pd.DataFrame,
    target: Target,
    skip_other_classes: bool,
    table_name: str,
    diagnostics: Diagnostics,
) -> pd.DataFrame:
    spellings = unify_label_case(rows["label"].tolist(), target.classes)
    if changes := [
        f"{label!r} as {spelling!r}"
        for label, spelling in sorted(spellings.items())
        if normalize_label(label) != spelling
    ]:
        diagnostics.notes.append(f"Labels were matched without case: {', '.join(changes[:10])}.")
    rows = rows.assign(label=rows["label"].map(spellings).astype(str))
    labels = rows["label"].tolist()
    if target.classes is None:
        if target.task is None and _is_continuous(list(set(labels))):
            diagnostics.problems.append(
                f"{table_name}: labels such as {format_names(dict.fromkeys(labels), 3)} look like "
                f"measurements. Give {Parameter('task', 'regression')} or, if they are classes, "
                f"name them with {Parameter('classes')}."
            )
    elif skip_other_classes:
        is_other = ~rows["label"].isin(map_labels_to_indices(labels, target.classes).keys())
        reason = f"of other classes ({format_names(sort_labels(set(rows['label'][is_other])))})"
        return _drop_rows(rows, is_other, reason, table_name, diagnostics)
    else:
        fix = f"To skip such slides, give {Parameter('skip_other_classes', True)}."
        problems = find_unknown_labels(rows["slide_id"].tolist(), labels, target.classes)
        diagnostics.problems += [f"{table_name}: {problem} {fix}" for problem in problems]
    return rows


def _is_continuous(labels: Sequence[str]) -> bool:
    """Return whether the distinct `labels` are non-integers, or many integers with gaps."""
    if not all(map(PLAIN_NUMBER.fullmatch, labels)):
        return False
    values = np.array([float(label.replace(",", ".")) for label in labels])
    has_gaps = len(labels) < 0.9 * (values.max() + 1) or values.min() < 0
    return bool((values != values.round()).any() or (len(labels) > MAX_SPARSE_CLASSES and has_gaps))


def _parse_numeric_column(
    rows: pd.DataFrame, column: str, table_name: str, diagnostics: Diagnostics
) -> pd.Series:
    """Parse `column` with the decimal mark under which most cells are numbers.

    A table's cells have passed through `disambiguate_numbers`, but a caller's strings have not.
    """
    cells = rows[column]
    values, comma_values = parse_numbers(cells, "."), parse_numbers(cells, ",")
    if comma_values.count() > values.count():
        values = comma_values
    elif comma_values.count() == values.count():
        is_ambiguous = cells.str.contains(",") & values.notna() & (values != comma_values)
        diagnostics.problems += [
            f"{table_name}: the comma in {cell!r} could mark decimals or thousands. Write "
            "decimals with a point, and thousands with no separator."
            for cell in cells[is_ambiguous].head(1)
        ]
    diagnostics.problems += [
        f"{table_name}: slide {slide_id!r} has {cell!r} where a number is needed. Write a plain "
        "number, or leave the cell empty."
        for slide_id, cell in rows.loc[~np.isfinite(values), ["slide_id", column]].to_numpy()
    ]
    return values


def _parse_events(
    cells: pd.Series, column: str, censored: bool, table_name: str, diagnostics: Diagnostics
) -> pd.Series:
    """Return whether each event occurred. Record any contradiction of `censored` as a problem."""
    events, invalid_values, conflicting_values, has_bare_flags = {}, [], [], False
    for value in cells.unique():
        # cBioPortal writes both a flag and a word, as in "1:DECEASED".
        code, _, word = map(to_label_key, value.partition(":"))
        word = (word or code).replace("_", " ")
        flag, word_event = BOOLEAN_VALUES.get(code), EVENT_WORDS.get(word)
        events[value] = word_event if flag is None else flag != censored
        has_bare_flags |= flag is not None and word_event is None
        if events[value] is None:
            invalid_values.append(value)
        elif word_event not in (None, events[value]) or (
            flag is None and censored and word in OUTCOME_WORDS
        ):
            conflicting_values.append(value)
    key = unicodedata.normalize("NFKC", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", column)).casefold()
    name_conflicts = bool(CENSORED_COLUMN_HINT.search(key))
    parameter, opposite_parameter = Parameter("event_column"), Parameter("censored_column")
    if censored:
        name_conflicts = not name_conflicts and bool(EVENT_COLUMN_HINT.search(key))
        parameter, opposite_parameter = opposite_parameter, parameter
    meaning = "censored" if censored else "that the event happened"
    if invalid_values:
        diagnostics.problems.append(
            f"{table_name}: {format_names(invalid_values)} in {column!r} says neither event nor "
            f"censored. Write 1 or 0; with {parameter}, 1 means {meaning}."
        )
    elif conflicting_values or (has_bare_flags and name_conflicts):
        conflict, fix = "its name says the opposite", "rename"
        if conflicting_values:
            conflict, fix = f"it holds {format_names(conflicting_values)}", "correct"
        diagnostics.problems.append(
            f"{table_name}: {parameter} says that 1 in {column!r} means {meaning}, but {conflict}. "
            f"Give it as {opposite_parameter}, or {fix} the column."
        )
    return cells.map(lambda value: bool(events[value])).astype(bool)
