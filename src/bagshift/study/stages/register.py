"""Register each part's candidate, and fail if a gate did not pass.

This stage always runs, so it also logs whatever MLflow has missed or lost.
"""

import logging

from bagshift.core.atomic_io import read_json
from bagshift.core.errors import GateError
from bagshift.early_exit.rule import Rule
from bagshift.report.console import format_summary
from bagshift.results.audit_tables import AuditTables
from bagshift.study import layout
from bagshift.study.evaluation import load_candidate
from bagshift.study.mlflow_sync import MlflowSync
from bagshift.study.params import Params
from bagshift.study.workspace import Workspace
from bagshift.tracking.registration import Candidate, register_candidate

UNAPPLIED_MESSAGE = (
    "This experiment registers no model until it is applied: run `dvc exp apply`, and then "
    "`dvc repro`. Its report is in MLflow."
)

logger = logging.getLogger("bagshift")


def run(params: Params) -> None:
    workspace, main = Workspace(params), AuditTables.read(layout.RESULTS / layout.AUDIT)
    names, mlflow_sync = workspace.model_names, MlflowSync(workspace)
    messages, rule, rule_gates = [format_summary(main)], None, []
    if params.evaluate.adaptive:
        rule, rule_audit = (
            Rule.load(layout.RULE),
            AuditTables.read(layout.RESULTS / layout.ADAPTIVE),
        )
        rule_gates = rule_audit.metadata.gates
        if not rule_audit.gates_passed:
            messages.append(
                "The stopping rule did not pass at the study's tolerance, which approval needs. "
                f"See {layout.RESULTS / layout.ADAPTIVE / layout.REPORT.name}."
            )
    with mlflow_sync.open_experiment() as experiment:
        audit_run_id, run_ids = mlflow_sync.log_evaluation(with_reports=True)
        selection = {} if mlflow_sync.is_unapplied else read_json(layout.SELECTION)
        for part, choice in selection.items():
            scopes = part, workspace.get_group(part)
            candidate = Candidate(
                load_candidate(params, choice, part, main),
                workspace.get_training_data(part).task,
                run_ids[choice["checkpoint"]],
                main.tables["candidates"].query("part == @part").set_index("selector"),
                [gate for gate in main.metadata.gates if gate.part in scopes] + rule_gates,
                rule,
                layout.RULE_SELECTOR,
            )
            messages += register_candidate(experiment, names[part], candidate, audit_run_id, main)
    messages.append(
        UNAPPLIED_MESSAGE if mlflow_sync.is_unapplied else f"Report: {layout.REPORT.absolute()}"
    )
    logger.info("\n".join(messages))
    if not main.gates_passed:
        raise GateError
