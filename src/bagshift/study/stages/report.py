"""The stage `report`: write each audit to results/, with its page and figures."""

from functools import partial

from bagshift.core.output_directory import OutputDirectory
from bagshift.report.page import copy_page
from bagshift.report.results import AuditResult
from bagshift.results.audit_tables import SUMMARY
from bagshift.study import layout
from bagshift.study.mlflow_sync import MlflowSync
from bagshift.study.params import Params
from bagshift.study.workspace import Workspace


def run(params: Params) -> None:
    for kind in layout.AUDITS:
        is_audit = kind in (layout.AUDIT, layout.ADAPTIVE)  # The others hold several audits.
        directory = OutputDirectory(layout.RESULTS / kind, "audit" if is_audit else "study")
        with directory.stage(last=SUMMARY) as staging:
            for path in (path for path in layout.list_audits() if path.parts[0] == kind):
                target = staging / path.relative_to(kind)
                target.mkdir(exist_ok=True)
                AuditResult.read(layout.EVALUATION / path).write(target)
    copy_page(layout.RESULTS / layout.AUDIT / layout.REPORT.name, layout.REPORT)
    mlflow_sync = MlflowSync(Workspace(params))
    mlflow_sync.try_sync(partial(mlflow_sync.log_evaluation, with_reports=True))
