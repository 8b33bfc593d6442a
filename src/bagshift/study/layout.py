"""The paths of the stages' outputs. dvc.yaml lists the same paths."""

from pathlib import Path

PARAMS = Path("params.yaml")
DVC_YAML = Path("dvc.yaml")
DVC_LOCK = Path("dvc.lock")

WORK = Path("work")
INPUTS = WORK / "inputs.json"
PREPARED = WORK / "prepared"
SIMULATED = PREPARED / "simulated"
EXTRACTED = PREPARED / "extracted"
PREPARED_FROM = PREPARED / "made.json"
STORE = WORK / "store"
EXTERNAL = WORK / "external"
TARGETS = WORK / "targets"
REPORTS = TARGETS / "reports.npz"
ORIGIN = TARGETS / "origin.json"
SPLIT = WORK / "split.csv"
COLUMNS = WORK / "columns"
LESIONS = WORK / "lesions"
EVIDENCE = "evidence.csv"
"""A file in an audited cohort's subdirectory of `LESIONS`."""
CHECKPOINTS = WORK / "checkpoints"
RUNS = WORK / "runs.json"
SELECTION = WORK / "selection.json"
PREDICTIONS = WORK / "predictions"
EVALUATION = WORK / "evaluation"

OPTUNA = WORK / "optuna.db"
LOCAL = WORK / ".local"
"""Caches that depend on this machine's paths and file times. DVC does not version them."""
PROGRESS = LOCAL / "progress"

RESULTS = Path("results")
METRICS = RESULTS / "metrics.json"
PLOTS = RESULTS / "plots"
RULE = RESULTS / "rule"
RULE_SELECTOR = f"adaptive({RULE.as_posix()})"
MODEL = RESULTS / "model"
REPORT = RESULTS / "report.html"

AUDIT = "audit"
"""The selected configuration on the test slides. This and the next three are under `RESULTS`."""
OTHER_COHORTS = "external"
OTHER_OBJECTIVES = "objectives"
ADAPTIVE = "adaptive"
AUDITS = (AUDIT, OTHER_COHORTS, OTHER_OBJECTIVES, ADAPTIVE)


def get_audit_directory(external_name: str | None) -> str:
    """Return the relative path of an external cohort's audit or, for None, the test slides'."""
    return AUDIT if external_name is None else f"{OTHER_COHORTS}/{external_name}"


def get_store_directory(external_name: str | None) -> Path:
    return STORE if external_name is None else EXTERNAL / external_name


def list_audits() -> list[Path]:
    """Return each evaluated audit's path, relative to both `EVALUATION` and `RESULTS`."""
    paths = (file.parent.relative_to(EVALUATION) for file in EVALUATION.rglob("summary.json"))
    return sorted(path for path in paths if path.parts[0] in AUDITS)
