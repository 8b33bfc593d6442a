"""`analyse` and `compare`, which take saved audits and need no model."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bagshift.analyses.base import Analysis
from bagshift.analyses.comparison import compare_audits
from bagshift.api.audit_runner import analyse_predictions
from bagshift.api.keywords import Columns, document_keywords
from bagshift.api.table_consistency import join_columns
from bagshift.config.audit import AuditSettings
from bagshift.core.errors import InputError
from bagshift.inference.folds import deduplicate_names
from bagshift.inference.predictions import Predictions
from bagshift.report.results import AuditResult, ComparisonResult
from bagshift.results.audit_tables import AuditTables, restore_predictions
from bagshift.tasks.decision_rule import DecisionRule

type SavedAudit = str | Path | AuditTables


@document_keywords
def analyse(
    result: SavedAudit,
    labels: Any = None,
    *,
    id_column: str | None = None,
    metrics: Columns | None = None,
    bootstrap: int | None = None,
    level: str | None = None,
    strata: Columns | None = None,
    by: Columns | None = None,
    stage: str | None = None,
    mean_prediction: bool | None = None,
    max_drop: Mapping[str, float] | None = None,
    held_out: bool | None = None,
    threshold: float | None = None,
    analyses: Sequence[Analysis] = (),
) -> AuditResult:
    """Compute new metrics, breakdowns, intervals or gates for an audit, without model or features.

    A setting that is left out keeps the value that the audit had.

    Args:
        result: an audit, or the directory that it was saved in.
        labels: a table of slides or patients with further columns, as a path or a DataFrame.
            Its labels, patients and split must agree with those that the audit saved.
        id_column: that table's column of ids, if the choice is unclear.

    Returns:
        A new result. The saved one is unchanged.

    Raises:
        InputError: if `labels` contradicts the audit, or a change needs the model again.
    """
    changes = _drop_unset(
        metrics=metrics,
        bootstrap=bootstrap,
        level=level,
        strata=strata,
        by=by,
        stage=stage,
        mean_prediction=mean_prediction,
        max_drop=max_drop,
        held_out=held_out,
        threshold=threshold,
    )
    audit = _open_audit(result)
    predictions = restore_predictions(audit)
    original = predictions.metadata.settings
    settings = original.with_changes(changes)
    is_tuned = isinstance(settings.threshold, str) or "plan_curve" in predictions.kept
    if is_tuned and settings.level != original.level:
        raise InputError(
            f"this audit chose its threshold or its plan at the {original.level} level, on "
            "validation slides that it did not keep. Audit again to change it.",
            parameter="level",
        )
    if threshold is not None:
        predictions = _apply_threshold(predictions, settings)
    reloaded = AuditSettings.parse(changes).columns if labels is not None else ()
    # A study draws its own split, which need not be the table's.
    check_split = not (settings.allow_seen or audit.metadata.study)
    predictions = join_columns(
        predictions, settings.columns, reloaded, labels, id_column, check_split
    )
    return AuditResult.from_tables(analyse_predictions(predictions, settings, analyses))


@document_keywords
def compare(
    first: SavedAudit,
    second: SavedAudit,
    *others: SavedAudit,
    names: Sequence[str] | None = None,
    metrics: Columns | None = None,
    bootstrap: int | None = None,
    level: str | None = None,
) -> ComparisonResult:
    """Test whether each model scores higher than the first under each selector, and loses less.

    Each difference is a model's minus the first's, paired by patient and by draw. The p-values
    are adjusted by Holm's method over all models and selectors, within each metric.

    Args:
        first: an audit, or the directory that it was saved in. Its settings are the defaults.
        second: another, of the same slides, with the same draws, seed and cap.
        others: any number of further ones.
        names: one for each audit. By default its checkpoint's name, followed by the architecture
            and then the audit's directory where that is needed to tell two apart.

    Returns:
        The scores and the paired differences, with their report.

    Raises:
        InputError: if the audits' slides, labels, task or draws differ, or if `names` repeat.
    """
    sources = [first, second, *others]
    audits = list(map(_open_audit, sources))
    if names is None:
        names = _name_audits(sources, audits)
    elif isinstance(names, str) or not len(names) == len({*names} - {""}) == len(audits):
        raise InputError(
            f"must be {len(audits)} different names, one for each audit, not {names!r}.",
            parameter="names",
        )
    changes = _drop_unset(metrics=metrics, bootstrap=bootstrap, level=level)
    named_audits = dict(zip(map(str, names), audits, strict=True))
    return ComparisonResult.from_tables(compare_audits(named_audits, changes))


def _name_audits(sources: Sequence[SavedAudit], audits: Sequence[AuditTables]) -> list[str]:
    """Return each checkpoint's name, with the architecture and directory that tell it apart."""
    keys = [(audit.metadata.models[0].name, audit.metadata.architecture) for audit in audits]
    paths = [None if isinstance(s, AuditTables) else Path(s).resolve() for s in sources]
    names = []
    for (name, architecture), path in zip(keys, paths, strict=True):
        qualifiers = [architecture] * any(key[0] == name and key[1] != architecture for key in keys)
        tied_paths = {p for p, key in zip(paths, keys, strict=True) if key == (name, architecture)}
        if path and tied_paths != {path}:
            parents = [tied_path.parent for tied_path in tied_paths if tied_path]
            qualifiers.append(path.relative_to(os.path.commonpath(parents)).as_posix())
        qualifier = ", ".join(filter(None, qualifiers))
        names.append(f"{name} ({qualifier})" if qualifier else name)
    return deduplicate_names(names)


def _drop_unset(**keywords: Any) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if value is not None}


def _open_audit(source: SavedAudit) -> AuditTables:
    audit = source if isinstance(source, AuditTables) else AuditTables.read(source)
    if audit.metadata.compared:
        raise InputError("This is a comparison. Give an audit.")
    return audit


def _apply_threshold(predictions: Predictions, settings: AuditSettings) -> Predictions:
    if isinstance(settings.threshold, str) or {"scan", "plan_curve"} & {*predictions.kept}:
        raise InputError(
            "a saved audit takes only a number, and only if it has no scan or plan, which "
            "depended on the old one. Audit again.",
            parameter="threshold",
        )
    threshold = DecisionRule(predictions.task).override(settings.threshold).to_dict()["threshold"]
    return predictions.with_thresholds(
        {fold_name: [threshold] * len(records) for fold_name, records in predictions.models.items()}
    )
