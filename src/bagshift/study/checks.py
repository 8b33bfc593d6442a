"""Validation of a study's cohorts, and warnings about its sample sizes. Both precede training."""

from collections.abc import Iterator, Mapping

import pandas as pd

from bagshift.analyses.estimator import Estimator
from bagshift.analyses.gates import Gates, find_underpowered_gates
from bagshift.api.audit_runner import check_audit
from bagshift.core.errors import Diagnostics, InputError, format_names, raise_problems
from bagshift.data.cohort import Cohort
from bagshift.data.feature_spec import FeatureSpec
from bagshift.data.tables.patients import to_patient_key
from bagshift.early_exit.conformal import count_required_patients
from bagshift.inference.folds import Fold
from bagshift.selection.parser import selector
from bagshift.study.cohorts import Cohorts, group_into_bags
from bagshift.study.params import Params
from bagshift.study.splitting import select_role
from bagshift.tasks.base import Task
from bagshift.tasks.embeddings import Retrieval
from bagshift.tasks.resolution import infer_cohort_task


def check_cohorts(params: Params, cohorts: Cohorts) -> None:
    """Run the audit's checks on every cohort, and refuse overlap with an external one.

    Raises:
        InputError: listing the problems of all cohorts.
    """
    task, problems, feature_dims = _resolve_task(params, cohorts[None]), [], {}
    # The test slides alone need a selector's files, such as regions.
    expressions = [
        *params.training_policies,
        *params.views.restricted,
        *(text for text in params.audited if not selector(text).uses("regions", "covered")),
    ]
    for name, cohort in cohorts.items():
        diagnostics = Diagnostics()
        for key, column in params.list_columns(name):
            try:
                cohort.column(column)
            except InputError as error:
                diagnostics.problems.append(f"{key}: {error}")
        if not diagnostics.problems:
            with diagnostics.collect_errors():
                fold = Fold([], group_into_bags(cohort, params.data), task)
                check_audit([fold], expressions, params.ungated_audit_settings)
                feature_dims[name] = fold.feature_dim
                if feature_dims.get(None, fold.feature_dim) != fold.feature_dim:
                    raise InputError(
                        f"It has {fold.feature_dim} features a patch, and the main cohort "
                        f"{feature_dims[None]}."
                    )
        if name is not None:
            diagnostics.problems += _find_overlap(cohorts[None], cohort, params.evaluate.allow_seen)
        problems += [_prefix_cohort(name, problem) for problem in diagnostics.problems]
    raise_problems(problems)


def check_feature_specs(specs: Mapping[str | None, Mapping[str, FeatureSpec]]) -> None:
    """Raise an `InputError` if a cohort mixes kinds of features, or differs from the main one.

    Args:
        specs: each slide's spec, by cohort (None for the main one) and slide id.
    """
    main_spec = FeatureSpec.merge(specs[None].items())
    for name in filter(None, specs):
        try:
            for slide_id, spec in specs[name].items():
                spec.check_model(slide_id, main_spec, "the study's model")
            FeatureSpec.merge([*specs[None].items(), *specs[name].items()])
        except InputError as error:
            raise InputError(_prefix_cohort(name, str(error))) from error


def find_gate_shortfalls(
    params: Params, cohort: Cohort, split: pd.DataFrame, max_drop: Mapping[str, float]
) -> Iterator[str]:
    """Yield a warning for each gate that an ideal model would not pass on the test patients."""
    settings = params.audit_settings.with_changes({"max_drop": max_drop})
    task, test_cohort = _resolve_task(params, cohort), select_role(cohort, split, "test")
    table, column = test_cohort.table, params.split.per
    groups = test_cohort.column(column) if column else pd.Series("", table.index)
    for group, slide_ids in table["slide_id"].groupby(groups):
        fold = Fold([], group_into_bags(test_cohort.subset(slide_ids), params.data), task)
        Gates().check(estimator := Estimator.from_folds([fold], settings))
        for warning in find_underpowered_gates(estimator):
            yield f"{group}: {warning}" if group else warning


def find_calibration_shortfalls(
    params: Params, cohort: Cohort, split: pd.DataFrame
) -> Iterator[str]:
    """Yield a warning if too few patients are set aside for `evaluate.adaptive`'s risk.

    The model's decisions are not known before training, so the labels approximate them.
    """
    if (adaptive := params.evaluate.adaptive) is None:
        return
    table = select_role(cohort, split, "calibration").table
    patient_count = table["patient_id"].nunique()
    counts = {"each of its two decisions": patient_count // 2}
    if labels := cohort.label_values():
        class_counts = table.groupby("label")["patient_id"].nunique()
        counts = {f"the class {label!r}": class_counts.get(label, 0) for label in labels}
    group, min_count = min(counts.items(), key=lambda item: item[1])
    if min_count < (required_count := count_required_patients(adaptive.risk)):
        yield (
            "Too few patients calibrate the stopping rule: split.calibration sets aside "
            f"{patient_count}, with {min_count} for {group}, and a risk of {adaptive.risk:g} needs "
            f"{required_count} for each decision. The rule will read many slides in full. Raise "
            "split.calibration or evaluate.adaptive.risk."
        )


def _resolve_task(params: Params, cohort: Cohort) -> Task:
    """Return the cohort's task, with `evaluate.positive` and a numeric `evaluate.threshold`."""
    task = Retrieval() if params.data.reports else infer_cohort_task(cohort)
    task, threshold = task.with_positive_class(params.evaluate.positive), params.evaluate.threshold
    if isinstance(threshold, str) and not task.has_positive_class:
        raise InputError(f"evaluate.threshold: {threshold!r} is for two unordered classes.")
    return task.with_threshold(threshold if isinstance(threshold, float) else None)


def _find_overlap(main: Cohort, external: Cohort, allow_shared_ids: bool) -> Iterator[str]:
    """Only stored cohorts have fingerprints, so `split` detects copied features, not `ingest`."""
    if "fingerprint" in main.table:
        is_copy = external.table["fingerprint"].isin(main.table["fingerprint"])
        if is_copy.any():
            yield (
                f"The features of {format_names(external.table['slide_id'][is_copy])} are in the "
                "main cohort too. Remove them from one."
            )
    for column in () if allow_shared_ids else ("slide_id", "patient_id"):
        main_keys = set(map(to_patient_key, main.table[column]))
        if ids := {name for name in external.table[column] if to_patient_key(name) in main_keys}:
            yield (
                f"The {column} {format_names(sorted(ids))} is in the main cohort too. Remove it "
                "from one or, if the ids only coincide, set evaluate.allow_seen."
            )
            return


def _prefix_cohort(external_name: str | None, message: str) -> str:
    return f"data.external.{external_name}: {message}" if external_name else message
