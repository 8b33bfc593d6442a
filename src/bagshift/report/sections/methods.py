"""A methods paragraph for authors to adapt, with the weights, settings and versions."""

from collections.abc import Iterator
from typing import Any

from bagshift.core.errors import format_count
from bagshift.report.audit_index import IndexedAudit
from bagshift.report.formatting import Scale, join_words
from bagshift.report.sections import Content, section
from bagshift.report.sections.gates import format_checkpoint
from bagshift.report.selectors import REFERENCE
from bagshift.report.summary import describe_cohort
from bagshift.report.tables import Cell, ReportTable
from bagshift.stats.bootstrap import MIN_STRATUM_SIZE


@section("Methods and provenance", order=100)
def provenance(audit: IndexedAudit) -> Content:
    yield "A paragraph to adapt, and the weights, settings and versions behind these numbers."
    yield from (describe_methods(audit), make_weights_table(audit), make_settings_table(audit))


def describe_methods(audit: IndexedAudit) -> str:
    design = (
        f"We used BagShift {audit.metadata.versions['bagshift']} to measure how the selection of "
        f"{audit.patch_noun} changes predictions on "
        f"{describe_cohort(audit, 'simulated ' * audit.simulated)}, holding the model and the "
        f"{audit.bag_noun} fixed."
    )
    parts = (
        _describe_training,
        _describe_views,
        _describe_statistics,
        _describe_intervals,
        _describe_analyses,
    )
    return " ".join([design, *(sentence for describe in parts for sentence in describe(audit))])


def _describe_training(audit: IndexedAudit) -> Iterator[str]:
    if (study := audit.metadata.study) is None:
        return
    seeds = format_count(len(audit.seeds), "seed")
    yield f"Models ({join_words(audit.configurations)}) were trained with {seeds}."
    if "sweep" in audit.tables and len(alphas := audit.tables["sweep"]["alpha"].unique()) > 1:
        grid = join_words(f"{alpha:g}" for alpha in alphas)
        yield f"The weight α was chosen from {grid} on validation {audit.bag_noun}s only."
    if audit.cohort_kind == "external":
        yield "This cohort took no part in training or in any choice."
    elif folds := study.fold_count:
        yield f"Test predictions were pooled over {folds} cross-validation folds."


def _describe_views(audit: IndexedAudit) -> Iterator[str]:
    settings = audit.settings
    extent = f"a fixed subset of at most {settings.cap:,} of the" if settings.cap else "all"
    yield f"The reference view held {extent} stored {audit.patch_noun}."
    if names := list(audit.restricted):
        if other_count := len(audit.selectors) - len(audit.main_selectors):
            names.append(format_count(other_count, "further selector"))
        draws = format_count(settings.draws, "draw")
        yield (
            f"It was compared with {join_words(names)}, with {draws} of each per {audit.bag_noun} "
            f"(selector seed {settings.seed})."
        )
    for selector in audit.restricted:
        if (description := audit.describe(selector, with_size=True)) != audit.describe(selector):
            yield f"The selector {selector} took {description}."
    if pairs := [f"{selector} with {audit.get_control(selector)}" for selector in audit.controlled]:
        yield f"To hold the number of {audit.patch_noun} fixed, we compared {join_words(pairs)}."


def _describe_statistics(audit: IndexedAudit) -> Iterator[str]:
    unit, seed_count = audit.bag_noun, len(audit.seeds)
    if audit.settings.level == "patient":
        unit = f"patient (on the mean of their {audit.bag_noun}s' predictions)"
    if audit.main_metric != audit.primary:
        reason = audit.get_level(REFERENCE, audit.primary)["undefined"]
        yield f"{audit.primary.title} was undefined, since {reason}."
    seeds = f", and is given as mean ± SD over {seed_count} seeds" if seed_count > 1 else ""
    yield (
        f"The metric reported, {audit.main_metric.noun}, was computed per {unit} for each draw and "
        f"averaged over draws{seeds}."
    )


def _describe_intervals(audit: IndexedAudit) -> Iterator[str]:
    if not audit.has_intervals:
        if not audit.is_single_slide:
            yield "No confidence intervals were computed."
        return
    settings, within = audit.settings, ""
    if strata := audit.metadata.strata:
        merging = f"merging strata under {MIN_STRATUM_SIZE} patients"
        within = f" stratified by {join_words(strata)} ({merging})"
    yield (
        f"Confidence intervals are paired 95% percentile intervals from {settings.bootstrap:,} "
        f"bootstrap resamples of patients{within}, each drawing n − 1 of n and rescaling. They are "
        "conditional on the trained models, and are not adjusted for multiple comparisons."
    )
    if "comparisons" in audit.tables:
        yield "An effect of training also needed a t-interval over seeds to exclude zero."


def _describe_analyses(audit: IndexedAudit) -> Iterator[str]:
    if "retention" in audit.tables:
        yield "A patch counted as tumour if any of it lay inside an annotated lesion."
    if "scan" in audit.tables and (scan := audit.settings.scan):
        anchors = f"a sample of at most {scan.anchors} patches"
        if audit.tables["scan"]["exact"].all():
            anchors = "every reference patch"
        yield f"A scan predicted on the {scan.size}-patch window around {anchors}."
    if "plan" in audit.tables:
        yield f"Budgets were chosen on validation {audit.bag_noun}s and then tested once."
    if names := dict.fromkeys(test.metric for gate in audit.verdicts for test in gate.metrics):
        yield (
            "Gates were non-inferiority tests of "
            f"{join_words(Scale.from_name(name).noun for name in names)}, with the tolerance as "
            "the margin. Each used the one-sided 97.5% bound of a Bayesian bootstrap with "
            "worst-case pseudo-observations."
        )


def make_weights_table(audit: IndexedAudit) -> ReportTable:
    rows: list[dict[str, Cell]] = [
        {
            "Model": format_checkpoint(model.name, model.fold_name)
            + (" (candidate)" if model.candidate else ""),
            "Hash of the weights": model.weights_hash or "unknown: an opaque model",
            "Threshold": _format_setting(model.threshold),
            "Encoding": model.execution.get("way", "unknown"),
        }
        for model in audit.metadata.models
    ]
    return ReportTable("weights", "Weights", "", rows, folded=True)


def make_settings_table(audit: IndexedAudit) -> ReportTable:
    metadata = audit.metadata
    entries = {
        "task": metadata.task,
        "classes": metadata.classes,
        "simulated": metadata.simulated,
        "input_fingerprint": metadata.input_fingerprint,
        **metadata.settings,
        **metadata.versions,
    }
    rows: list[dict[str, Cell]] = [
        {"Item": key, "Value": _format_setting(value)} for key, value in entries.items()
    ]
    return ReportTable("settings", "Data, settings and versions", "", rows, folded=True)


def _format_setting(value: Any) -> str:
    if isinstance(value, dict):
        value = [f"{key}: {_format_setting(inner)}" for key, inner in value.items()]
    if isinstance(value, list | tuple):
        return "; ".join(map(str, value)) or "none"
    return "none" if value is None else str(value)
