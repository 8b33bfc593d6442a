"""`monitor`, which tests a deployed stopping rule on the slides that `predict` verified."""

from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from bagshift.core.errors import Diagnostics, InputError, format_count, format_names, raise_problems
from bagshift.core.parameters import Parameter
from bagshift.data.tables.columns import choose_patient_column, get_named_column
from bagshift.data.tables.extra_columns import read_columns
from bagshift.data.tables.files import open_table
from bagshift.data.tables.labels import is_blank
from bagshift.data.tables.patients import parse_barcode_patient, resolve_patients, to_patient_key
from bagshift.early_exit.answers import MonitoredRule, read_verified_slides
from bagshift.early_exit.monitoring import summarize_rates, track_rates
from bagshift.report.monitoring import MonitorResult
from bagshift.results.schema import name_groups


def monitor(
    directories: str | Path | Iterable[str | Path],
    by: str | Sequence[str] | None = None,
    labels: Any = None,
    *,
    id_column: str | None = None,
    patient_column: str | None = None,
) -> MonitorResult:
    """Test whether a stopping rule disagrees with the whole slide more often than its risk allows.

    It needs no diagnoses. For a rule that keeps its risk, the probability of any alarm is at most
    5%, over all decisions and groups and however often you check. Rules are never pooled.

    Args:
        directories: those that `predict_all` wrote with `verify_fraction`, or just one.
        by: columns of `labels`, such as "site". Each of their values is also tested separately.
        labels: a table of slides or patients, as a path or a DataFrame. It supplies `by` and the
            patients, each of whom counts once for a decision, by their first verified slide.
        id_column: that table's column of ids, if the choice is unclear.
        patient_column: its column of patients, if the choice is unclear.

    Returns:
        `alarm`, the table `rates`, and the report. `save` writes them to a directory.

    Raises:
        InputError: if a directory holds no predictions, if none has a verified slide, or if `by`
            is not in `labels`.
    """
    if isinstance(directories, str | PathLike):
        directories = [Path(directories)]
    paths = [Path(directory).expanduser() for directory in directories]
    columns = list(dict.fromkeys([by] if isinstance(by, str) else by or ()))
    if labels is None and (columns or id_column or patient_column):
        raise InputError(f"Give {Parameter('labels')}, the table that has those columns.")
    diagnostics = Diagnostics()
    rules, slides = _read_directories(paths, diagnostics)
    slides["patient_id"], groups = _join_table(
        slides["slide_id"], labels, columns, id_column, patient_column, diagnostics
    )
    histories = [
        track_rates(rules[str(rule_id)], rule_slides, groups)
        for rule_id, rule_slides in slides.groupby("rule", sort=False)
    ]
    history, monitored = pd.concat(histories, ignore_index=True), list(rules.values())
    rates, is_simulated = summarize_rates(history, monitored), bool(slides["simulated"].any())
    return MonitorResult(rates, history, monitored, diagnostics.notes, is_simulated)


def _read_directories(
    directories: Sequence[Path], diagnostics: Diagnostics
) -> tuple[dict[str, MonitoredRule], pd.DataFrame]:
    """Return the rules by id, and all verified slides in order of time, each with its `rule`."""
    rules, tables, unverified = {}, [], []
    for directory in directories:
        if (verified := read_verified_slides(directory)) is None:
            unverified.append(directory)
        else:
            rule, table = verified
            rules[rule.id] = rule
            tables.append(table.assign(rule=rule.id))
    advice = f"Predict with a rule and {Parameter('verify_fraction', 0.05)}."
    if not any(map(len, tables)):
        raise InputError(
            f"No slide was verified in {format_names(directories) or 'any directory'}. {advice}"
        )
    if unverified:
        diagnostics.notes.append(f"Nothing was verified in {format_names(unverified)}. {advice}")
    return rules, pd.concat(tables).sort_values(["verified_at", "slide_id"], ignore_index=True)


def _join_table(
    slide_ids: pd.Series,
    labels: Any,
    columns: list[str],
    id_column: str | None,
    patient_column: str | None,
    diagnostics: Diagnostics,
) -> tuple[pd.Series, pd.DataFrame]:
    """Return a key for each slide's patient, and each slide's values in `columns`."""
    patient_cells, groups = None, pd.DataFrame(index=slide_ids.index)
    if labels is not None:
        table = open_table(labels, expect=[id_column, patient_column, *columns])
        for name in columns:
            get_named_column(table, name, "by")
        patient_column = choose_patient_column(table, patient_column)
        barcodes = slide_ids.map(parse_barcode_patient)
        slides = pd.DataFrame(
            {"slide_id": slide_ids, "patient_id": barcodes.where(barcodes != "", slide_ids)}
        )
        names = [*columns, *filter(None, [patient_column])]
        cells = read_columns(labels, slides, names, id_column=id_column)
        patient_cells = cells[patient_column] if patient_column else None
        groups = groups.assign(
            **{name: name_groups(cells[name]).mask(is_blank(cells[name]), "") for name in columns}
        )
    patients = resolve_patients(slide_ids, patient_cells, "The table", diagnostics)
    raise_problems(diagnostics.problems)
    if unknown_count := int((patients == "").sum()):
        diagnostics.notes.append(
            f"{format_count(unknown_count, 'verified slide')} with no known patient counted as a "
            f"patient each, which is valid only if none share one. Give {Parameter('labels')} with "
            "a patient column."
        )
    for name, values in groups.items():
        if (is_missing := values == "").any():
            diagnostics.notes.append(
                f"{format_count(int(is_missing.sum()), 'verified slide')} with no {name} "
                f"({format_names(slide_ids[is_missing], 3)}) counted only among all patients."
            )
    return patients.map(to_patient_key).where(patients != "", "slide:" + slide_ids), groups
