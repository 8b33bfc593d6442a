"""Compares models on the criteria, on the same slides, paired by patient and by draw."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from bagshift.analyses.criteria import MIN_UNANIMOUS_PATIENTS, Criteria
from bagshift.analyses.estimator import Estimator
from bagshift.analyses.response import describe_change
from bagshift.config.audit import AuditSettings
from bagshift.core.errors import InputError, format_names, raise_problems
from bagshift.core.parameters import Parameter
from bagshift.inference.predictions import REFERENCE, Predictions
from bagshift.results.audit_tables import AuditTables, restore_predictions
from bagshift.results.schema import AuditMetadata, ComparedAudit
from bagshift.stats.estimates import FLOAT_TOLERANCE, Estimate
from bagshift.stats.hypothesis_tests import adjust_holm, compute_p_value, count_effective_patients

EXTRA_METRICS = ("balanced_accuracy",)
"""Compared along with the criteria, since it weighs sensitivity against specificity."""
PAIRED_SETTINGS = ("draws", "seed", "cap", "metrics", "bootstrap", "level", "strata")
SHARED_FIELDS = (
    *("task", "task_settings", "classes", "class_groups", "positive_class", "labelled"),
    *("slide_count", "versions"),
)


def compare_configurations(
    estimator: Estimator,
    configurations: Mapping[str, Predictions],
    pairs: Sequence[tuple[str, str]],
    require_seed_interval: bool = False,
) -> dict[str, pd.DataFrame]:
    """Estimate each configuration's criteria and `settings.metrics`, and each pair's difference.

    A difference is given for the `level` of a metric under a selector, and for its `change` from
    the reference view. Its `claim` is true if its interval over patients excludes zero, and so does
    its interval over seeds wherever both sides have the same several seeds. Its `p_adjusted`
    is Holm's adjustment of `p_value` over all pairs and selectors, in that metric and quantity.

    Args:
        estimator: The estimator of the slides that all configurations predicted.
        configurations: The predictions, by name.
        pairs: The (configuration, baseline) names to compare.
        require_seed_interval: Whether a claim is about training, so that one seed supports none.

    Returns:
        The tables `configurations`, `configuration_seeds`, `comparisons` and `comparison_seeds`.
    """
    criteria = _find_shared_criteria(configurations, estimator.settings)
    names = {*criteria.names, *EXTRA_METRICS, *estimator.settings.metrics}
    metrics = [metric for metric in estimator.metrics if metric.name in names]
    selectors = [
        selector
        for selector in next(iter(configurations.values())).outputs
        if all(
            selector in predictions.outputs and predictions.get_applicable_mask(selector).all()
            for predictions in configurations.values()
        )
    ]
    arms = {
        (name, selector): (predictions, selector)
        for name, predictions in configurations.items()
        for selector in selectors
    }
    levels = estimator.estimate(arms, metrics, estimator.all_slides)
    outcomes = list(product(selectors, (metric.name for metric in metrics)))

    estimates, level_rows, seed_level_rows = {}, [], []
    for name, (selector, metric) in product(configurations, outcomes):
        level = estimates[name, selector, metric, "level"] = levels[(name, selector), metric]
        change = level - levels[(name, REFERENCE), metric]
        estimates[name, selector, metric, "change"] = change
        key = {"configuration": name, "selector": selector, "metric": metric}
        change_columns = {
            f"change_{column}": value
            for column, value in describe_change(change).items()
            if "seeds" not in column
        }
        low, high = level.interval
        level_columns = {"mean": level.mean, "sd": level.sd, "low": low, "high": high}
        level_rows.append(key | level_columns | change_columns)
        seed_level_rows += [
            key | {"model": seed, "value": value}
            for seed, value in zip(configurations[name].model_names, level.per_model, strict=True)
        ]

    difference_rows, seed_difference_rows = [], []
    units, patient_counts = estimator.build_units(estimator.all_slides), {}
    for name, predictions in configurations.items():
        scores = estimator.get_scores(predictions, REFERENCE, units)
        for tested in metrics:
            patient_counts[name, tested.name] = count_effective_patients(
                tested, scores, units.targets, units.bootstrap.patients
            )
    for pair, (selector, metric), quantity in product(pairs, outcomes, ("level", "change")):
        if (selector, quantity) == (REFERENCE, "change"):
            continue
        candidate, baseline = (estimates[name, selector, metric, quantity] for name in pair)
        seeds = configurations[pair[0]].model_names
        if candidate.seed_count != baseline.seed_count:
            candidate, baseline = candidate.average_seeds(), baseline.average_seeds()
            seeds = ["all seeds"]
        difference = candidate - baseline
        patient_count = min(patient_counts[name, metric] for name in pair)
        key = {"configuration": pair[0], "baseline": pair[1], "selector": selector}
        key |= {"metric": metric, "quantity": quantity}
        seed_low, seed_high = difference.seed_interval
        claim = _is_significant(difference, require_seed_interval or len(seeds) > 1, patient_count)
        seed_columns = {"seed_low": seed_low, "seed_high": seed_high, "claim": claim}
        test_columns = seed_columns | {"p_value": compute_p_value(difference, patient_count)}
        difference_rows.append({**key, **describe_change(difference), **test_columns})
        for index, seed in enumerate(seeds):
            columns = describe_change(difference.select_seed(index))
            interval = {column: columns[column] for column in ("estimate", "low", "high")}
            seed_difference_rows.append({**key, "model": seed, **interval})
    rows_by_table = {
        "configurations": level_rows,
        "configuration_seeds": seed_level_rows,
        "comparisons": difference_rows,
        "comparison_seeds": seed_difference_rows,
    }
    tables = {name: pd.DataFrame(rows) for name, rows in rows_by_table.items() if rows}
    if pairs:
        families = tables["comparisons"].groupby(["metric", "quantity"])["p_value"]
        tables["comparisons"]["p_adjusted"] = families.transform(adjust_holm)
    return tables


def compare_audits(audits: Mapping[str, AuditTables], changes: Mapping[str, Any]) -> AuditTables:
    """Compare each of `audits` with the first, under the first's settings with `changes`.

    Raises:
        InputError: if the audits' slides, labels, task or views cannot be paired.
    """
    configurations = {name: restore_predictions(audit) for name, audit in audits.items()}
    first_name, *other_names = configurations
    first = configurations[first_name]
    for name in other_names:
        _check_comparable({first_name: first, name: configurations[name]})
    settings = first.metadata.settings.with_changes(changes)
    estimator = Estimator.from_predictions(first, settings)
    for predictions in configurations.values():
        # This also raises if the audit's task lacks a requested metric.
        requested = AuditSettings(metrics=settings.metrics)
        if Estimator.from_predictions(predictions, requested).primary is not estimator.primary:
            raise InputError("Only some of the audits have a threshold, and none has labels.")
    sides = {name: audit.metadata for name, audit in audits.items()}
    metadata = AuditMetadata(
        **{name: getattr(sides[first_name], name) for name in SHARED_FIELDS},
        compared={name: ComparedAudit(**dict(side)) for name, side in sides.items()},
        simulated=any(side.simulated for side in sides.values()),
        primary_metric=estimator.primary.name,
        criteria=list(_find_shared_criteria(configurations, settings).names),
        patient_count=estimator.count_patients(estimator.all_slides),
        settings=settings.model_dump(mode="json", include=set(PAIRED_SETTINGS)),
        gates=[],
        notes=_merge_notes(sides),
    )
    pairs = [(name, first_name) for name in other_names]
    tables = compare_configurations(estimator, configurations, pairs)
    patch_counts = pd.concat(
        audit.tables["selectors"][["selector", "mean_patches"]].assign(configuration=name)
        for name, audit in audits.items()
    )
    tables["configurations"] = tables["configurations"].merge(patch_counts)
    return AuditTables(metadata, tables)


def _merge_notes(sides: Mapping[str, AuditMetadata]) -> list[str]:
    """Return each distinct note, after the names of its audits unless all have it."""
    names_by_note = defaultdict(list)
    for name, side in sides.items():
        for note in dict.fromkeys(side.notes):
            names_by_note[note].append(name)
    return [
        note if len(names) == len(sides) else f"{', '.join(names)}: {note}"
        for note, names in names_by_note.items()
    ]


def _find_shared_criteria(
    configurations: Mapping[str, Predictions], settings: AuditSettings
) -> Criteria:
    """Return the criteria that apply to every configuration. Only some may have a threshold."""
    first, *others = (
        Criteria.from_predictions(predictions, settings).names
        for predictions in configurations.values()
    )
    return Criteria(tuple(name for name in first if all(name in names for names in others)))


def _is_significant(difference: Estimate, use_seed_interval: bool, patient_count: int) -> bool:
    """Return whether the intervals exclude zero. In a small cohort they need a width too."""
    low, high = difference.interval
    ends = np.array([low, high, *(difference.seed_interval if use_seed_interval else ())])
    is_informative = high - low >= FLOAT_TOLERANCE or patient_count >= MIN_UNANIMOUS_PATIENTS
    return bool(is_informative and ((ends > 0).all() or (ends < 0).all()))


def _check_comparable(pair: Mapping[str, Predictions]) -> None:
    """Raise `InputError` unless the rows and draws of two audits, by name, can be paired."""
    (first_name, first), (second_name, second) = pair.items()
    audits = f"The audits {first_name!r} and {second_name!r}"
    first_ids, second_ids = first.slides["slide_id"].tolist(), second.slides["slide_id"].tolist()
    if first_ids != second_ids:
        unmatched_ids = sorted({*first_ids} ^ {*second_ids})
        raise InputError(
            f"{audits} must be of the same slides, but "
            + (
                f"only one of them has {format_names(unmatched_ids)}."
                if unmatched_ids
                else "their folds overlap differently."
            )
        )
    if len({(task.kind, task.classes, task.positive) for task in (first.task, second.task)}) > 1:
        raise InputError(f"{audits} differ in their task, their classes or the positive class.")
    problems = [
        f"{audits} differ in {subject}, so their rows cannot be paired."
        for subject, is_equal in {
            "their labels": np.array_equal(first.targets, second.targets),
            "their patients": first.slides["patient_id"].equals(second.slides["patient_id"]),
        }.items()
        if not is_equal
    ]
    first_settings, second_settings = dict(first.metadata.settings), dict(second.metadata.settings)
    problems += [
        (
            f"{audits} differ in {Parameter(name)} ({first_settings[name]} and "
            f"{second_settings[name]}), so their views cannot be paired. Audit one of them again."
        )
        for name in ("draws", "seed", "cap")
        if first_settings[name] != second_settings[name]
    ]
    raise_problems(problems)
