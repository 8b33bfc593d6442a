"""The stage `evaluate`: audit the selected configuration on held-out slides, and log it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd

from bagshift.config.training import ORIGINAL
from bagshift.core.atomic_io import read_json, write_json
from bagshift.core.output_directory import OutputDirectory
from bagshift.data.csv_files import write_csv
from bagshift.models.exporting import write_model
from bagshift.results.audit_tables import AuditTables, replace_nan
from bagshift.study import layout
from bagshift.study.evaluation import Evaluation, load_candidate
from bagshift.study.mlflow_sync import MlflowSync
from bagshift.study.params import Params
from bagshift.study.prediction_cache import PredictionCache
from bagshift.study.workspace import Workspace


def run(params: Params) -> None:
    workspace = Workspace(params)
    mlflow_sync = MlflowSync(workspace)
    with mlflow_sync.track_stage():
        _write_audits(workspace)
    mlflow_sync.try_sync(partial(mlflow_sync.log_evaluation, with_reports=False))


def _write_audits(workspace: Workspace) -> None:
    params = workspace.params
    evaluation = Evaluation(workspace, read_json(layout.SELECTION), PredictionCache())
    main = evaluation.audit_selection()
    external = {
        name: replace(evaluation, external_name=name).audit_selection()
        for name in params.data.external
    }
    main = add_external_results(main, external)

    audits = {layout.AUDIT: main}
    audits |= {layout.get_audit_directory(name): audit for name, audit in external.items()}
    for objective in (*params.evaluate.in_full, *[ORIGINAL] * bool(params.train.init_checkpoint)):
        audits[f"{layout.OTHER_OBJECTIVES}/{objective}"] = evaluation.audit_objective(objective)
    if adaptive := params.evaluate.adaptive:
        audits[layout.ADAPTIVE] = evaluation.audit_stopping_rule(main, adaptive.risk)
        for name in ("stopping", "stopping_rules", "stopping_disagreement"):
            main.tables[f"adaptive_{name}"] = audits[layout.ADAPTIVE].tables[name]
    else:
        with OutputDirectory(layout.RULE, "rule").stage():
            pass  # DVC needs the directory, and an earlier rule must not remain in it.
    with OutputDirectory(layout.EVALUATION, "study").stage() as staging:
        for directory, audit in audits.items():
            (staging / directory).mkdir(parents=True)
            audit.write_tables(staging / directory)
    with OutputDirectory(layout.MODEL, "model").stage() as staging:
        for part, choice in evaluation.selection.items():
            target = staging / workspace.model_names[part] if part else staging
            write_model(load_candidate(params, choice, part, main), target)
    _write_dvc_metrics(main, external)
    evaluation.cache.evict_unused()


def add_external_results(main: AuditTables, external: Mapping[str, AuditTables]) -> AuditTables:
    """Return `main` with the external cohorts' metrics, contrasts and notes."""
    tables, notes = dict(main.tables), list(main.metadata.notes)
    for table in ("metrics", "contrasts") if external else ():
        frames = [audit.tables[table].assign(cohort=name) for name, audit in external.items()]
        tables[f"external_{table}"] = pd.concat(frames, ignore_index=True)
    notes += [
        f"{name}: {note}" for name, audit in external.items() for note in audit.metadata.notes
    ]
    return replace(main, tables=tables, metadata=main.metadata.with_entries(notes=notes))


def _write_dvc_metrics(main: AuditTables, external: Mapping[str, AuditTables]) -> None:
    """Write the files that `dvc metrics` and `dvc plots` show and compare."""
    metadata, primary = main.metadata, main.metadata.primary_metric
    policies = main.tables["configurations"]["selector"].unique()

    def get_primary_metric(audit: AuditTables) -> dict[str, Any]:
        rows = audit.metrics[audit.metrics["metric"] == primary]
        return {primary: rows.set_index("selector")["mean"][policies].to_dict()}

    metrics: dict[str, Any] = {"simulated": metadata.simulated}
    if metadata.study and len(metadata.study.selected) == 1:
        metrics["alpha"] = metadata.study.selected[0].alpha
    metrics |= get_primary_metric(main)
    if external:
        metrics["external"] = {name: get_primary_metric(audit) for name, audit in external.items()}
    if metadata.gates:
        metrics["gates_passed"] = main.gates_passed
    write_json(layout.METRICS, replace_nan(metrics))

    origin = "simulated" if metadata.simulated else "real"
    contrasts = main.contrasts.query("metric == @primary and baseline == 'reference'")
    response = contrasts[contrasts["selector"].isin(policies)]
    columns = ["selector", "estimate", "low", "high"]
    write_csv(response[columns].assign(data=origin), layout.PLOTS / "response.csv")
    sweep = main.tables["sweep"].query("selector == 'policy mean'")
    curve = sweep.groupby("alpha", as_index=False).agg(validation=("value", "mean"))
    write_csv(curve.assign(data=origin), layout.PLOTS / "alpha.csv")
