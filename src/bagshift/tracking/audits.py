"""An audit as an MLflow run, with its paired metrics and its files."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

import pandas as pd
from mlflow.entities import Run

from bagshift.core.errors import InputError, format_names
from bagshift.core.hashing import hash_json
from bagshift.core.output_directory import OutputDirectory
from bagshift.data.cohort import Cohort
from bagshift.data.feature_spec import FeatureSpec
from bagshift.data.provenance import Provenance
from bagshift.early_exit.rule import Rule
from bagshift.early_exit.selector import Adaptive
from bagshift.models.base import MILModel
from bagshift.models.fingerprinting import compute_fingerprint
from bagshift.results.audit_tables import AuditTables
from bagshift.selection.parser import selector
from bagshift.tasks.decision_rule import DecisionRule
from bagshift.tracking import descriptions
from bagshift.tracking.file_viewer import embed_files
from bagshift.tracking.packaging import get_feature_dim
from bagshift.tracking.registration import Candidate, register_candidate
from bagshift.tracking.runs import (
    DESCRIPTION_TAG,
    PARENT_TAG,
    Experiment,
    log_batch,
    sanitize_name,
)
from bagshift.tracking.store import connect

MAX_SELECTORS = 8
"""MLflow's metrics cover this many selectors. The run's tables hold all the others."""
REPORT_FILE = "report.html"


def log_audit(
    experiment: Experiment,
    audit: AuditTables,
    name: str,
    tags: Mapping[str, str],
    metrics: Mapping[str, float],
) -> Run:
    """Return the audit's run, which is logged unless it exists. The caller uploads its files."""
    metadata = audit.metadata

    def log_content(run_id: str) -> None:
        report_link = experiment.get_link(run_id, descriptions.REPORT_PAGE)
        description = descriptions.describe_audit(audit, list_main_selectors(audit), report_link)
        log_batch(
            experiment.client,
            run_id,
            metadata.settings,
            {0: metrics},
            {DESCRIPTION_TAG: description},
        )

    audit_tags = {
        "kind": "audit",
        "gates": descriptions.summarize_gates(metadata.gates),
        "input_fingerprint": metadata.input_fingerprint,
        "simulated": str(metadata.simulated),
    }
    key = hash_json([name, tags.get(PARENT_TAG), audit.fingerprint])
    return experiment.get_or_create_run(key, name, {**tags, **audit_tags}, log_content)


def upload_audit(experiment: Experiment, run: Run, directory: Path, names: Iterable[str]) -> None:
    """Upload the files `names` of `directory`. The report is given a viewer for the others."""
    files = {name: directory / name for name in names}
    with TemporaryDirectory() as temporary:
        if report := files.pop(REPORT_FILE, None):
            page = embed_files(report.read_text("utf-8"), files)
            files[REPORT_FILE] = Path(temporary, REPORT_FILE)
            files[REPORT_FILE].write_text(page, "utf-8")
        experiment.upload_files(run, files)


def list_main_selectors(audit: AuditTables) -> list[str]:
    """Return the reference view, a study's policies or the first selectors, and those gated."""
    selectors = audit.tables.get("configurations", audit.metrics)["selector"].unique()
    gated = [gate.selector for gate in audit.metadata.gates]
    return list(dict.fromkeys([*selectors[: 1 + MAX_SELECTORS], *gated]))


def get_paired_metrics(results: pd.DataFrame, name: str) -> dict[str, float]:
    """Return MLflow metrics `name`/SELECTOR and `name`_change/SELECTOR from a results table."""
    metrics = {f"{name}/{selector}": mean for selector, mean in results["mean"].items()}
    for expression, row in results.iterrows():
        metrics |= get_interval_metrics(f"{name}_change/{expression}", row)
    return metrics


def get_interval_metrics(name: str, row: pd.Series) -> dict[str, float]:
    name = sanitize_name(name)
    return {name: row["estimate"], f"{name}_low": row["low"], f"{name}_high": row["high"]}


def publish_audit(
    audit: AuditTables,
    directory: Path,
    models: Sequence[MILModel],
    name: str | None,
    validation: Cohort | None = None,
    cohort: Cohort | None = None,
) -> list[str]:
    """Log an audit made outside a study, and return messages for the user.

    Args:
        audit: the audit.
        directory: where it was saved.
        models: the audited models.
        name: if given, the one model is registered under it, with the audit's stopping rule.
        validation: the slides on which the audit chose the threshold, if it did. They enter the
            registered model's provenance, so that no later gate passes on them.
        cohort: the audited slides, which give the feature dimension of a user's module.
    """
    metadata = audit.metadata
    results = descriptions.get_mean_results(audit, list_main_selectors(audit))
    with connect() as client:
        experiment = Experiment(client, name or "bagshift audits")
        run_name = "audit: " + ", ".join(model.name for model in metadata.models)
        metrics = get_paired_metrics(results, metadata.primary_metric)
        run = log_audit(experiment, audit, run_name, {}, metrics)
        upload_audit(experiment, run, directory, OutputDirectory(directory, "audit").list_files())
        if name is None:
            return [f"Logged to MLflow as run {run.info.run_id}."]
        model = _attach_decision_rule(models[0], audit)
        if cohort is not None and not get_feature_dim(model):
            spec = FeatureSpec(feature_dim=cohort[cohort.ids[0]].features.shape[1])
            model.card = replace(model.card, feature_spec=spec)
        if validation is not None:
            provenance = model.card.provenance | Provenance.from_cohort("validation", validation)
            model.card = replace(model.card, provenance=provenance)
        candidate = Candidate(
            model, audit.task, run.info.run_id, results, metadata.gates, *_find_rule(model, audit)
        )
        return register_candidate(experiment, name, candidate, run.info.run_id, audit)


def _find_rule(model: MILModel, audit: AuditTables) -> tuple[Rule | None, str]:
    """Return the stopping rule to register with `model`, if any, and its selector's expression.

    The audit verified that the rule is for these weights and decides as `model` does. It is given
    the fingerprint of `model`, which also stores the audit's threshold.
    """
    expressions = [s for s in audit.metadata.settings["selectors"] if s.startswith("adaptive(")]
    gated = [s for s in expressions if any(gate.selector == s for gate in audit.metadata.gates)]
    if not (expressions := gated or expressions):
        return None, ""
    if len(expressions) > 1:
        raise InputError(
            f"A version holds one stopping rule, and this audit has {format_names(expressions)}. "
            "It was logged, but nothing was registered. Set a gate on only the rule to deploy."
        )
    rule = cast(Adaptive, selector(expressions[0])).rule
    fingerprint = compute_fingerprint(model, rule.n_features)
    return rule.model_copy(update={"model": fingerprint}), expressions[0]


def _attach_decision_rule(model: MILModel, audit: AuditTables) -> MILModel:
    """Return a copy of `model` that decides as in `audit`, unless at its slides' median risk."""
    rule = DecisionRule(audit.task)
    if audit.metadata.settings.get("threshold") is None:
        rule = DecisionRule.from_metadata(model.card, audit.task)
    model = copy.copy(model if rule.task.classes else model.for_task(rule.kind))
    model.card = rule.attach_to(model.card)
    if audit.metadata.labelled and model.card.classes is None:
        model.card = replace(model.card, classes=audit.task.card.get("classes"))
    return model
