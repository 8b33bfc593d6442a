"""The Markdown descriptions of audit runs and model versions in MLflow."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence

import pandas as pd

from bagshift.models.base import MILModel
from bagshift.results.audit_tables import AuditTables
from bagshift.results.verdict import STATUSES, Verdict
from bagshift.tracking.packaging import SOURCE_DIRECTORY, get_feature_dim

REPORT_PAGE = "artifacts/report.html"
"""The page of an audit run that shows its report."""
SIMULATED_NOTICE = "**The data are simulated.**"
NO_GATE = "none set"
CHANGE_COLUMNS = ["estimate", "low", "high"]


def summarize_gates(gates: Sequence[Verdict]) -> str:
    """Return the worst verdict of `gates`, or `NO_GATE`."""
    verdicts = {gate.verdict for gate in gates}
    return next((status for status in STATUSES if status in verdicts), NO_GATE)


def get_mean_results(audit: AuditTables, selectors: Sequence[str]) -> pd.DataFrame:
    """Return by selector the primary metric's `mean` over models, and its `CHANGE_COLUMNS`."""
    primary_metric = audit.metadata.primary_metric
    levels, changes = (
        table[table["metric"] == primary_metric].set_index("selector")
        for table in (audit.metrics, audit.contrasts.query("baseline == 'reference'"))
    )
    results = levels[["metric", "mean", "slides", "patients"]].join(changes[CHANGE_COLUMNS])
    return results.loc[[selector for selector in selectors if selector in results.index]]


def find_candidate(audit: AuditTables) -> str | None:
    """Return the name of the seed that the report opens with, unless it opens with the mean."""
    seeds, models = audit.metadata.seeds, audit.metadata.models
    candidates = {seeds[i % len(seeds)] for i, model in enumerate(models) if model.candidate}
    return candidates.pop() if len(candidates) == 1 < len(seeds) else None


def get_seed_results(audit: AuditTables, selectors: Sequence[str], seed: str) -> pd.DataFrame:
    """Return the `mean` and the `CHANGE_COLUMNS` of the model named `seed` alone, by selector."""
    table = audit.tables["seeds"]
    table = table[(table["model"] == seed) & (table["metric"] == audit.metadata.primary_metric)]
    baseline = table["baseline"].fillna("")
    levels = table[baseline == ""].set_index("selector")["estimate"].rename("mean").to_frame()
    results = levels.join(table[baseline == "reference"].set_index("selector")[CHANGE_COLUMNS])
    return results.loc[[selector for selector in selectors if selector in results.index]]


def describe_results(
    audit: AuditTables, selectors: Sequence[str], gains: Mapping[str, str] | None = None
) -> str:
    """Tabulate the primary metric, and say which models each figure is for.

    Args:
        audit: the audit.
        selectors: the rows.
        gains: by selector, a further column that compares with the study's baseline.
    """
    metric, model_count = audit.metadata.primary_metric, len(audit.metadata.seeds)
    means = get_mean_results(audit, selectors)
    mean_table = format_results(means, metric, gains)
    if model_count == 1:
        return mean_table
    mean_title = f"**The mean of {model_count} models**, which this run's metrics hold"
    if (candidate := find_candidate(audit)) is None:
        return join_paragraphs(f"{mean_title} and the report opens with:", mean_table)
    return join_paragraphs(
        f"**The candidate alone**, {format_code(candidate)}, which gates judge and the report "
        "opens with. Its metrics here start with `candidate_`:",
        format_results(get_seed_results(audit, selectors, candidate), metric),
        f"{mean_title} as `test_`:",
        mean_table,
    )


def describe_audit(audit: AuditTables, selectors: Sequence[str], report_link: str) -> str:
    metadata = audit.metadata
    return join_paragraphs(
        f"[Open the report]({report_link}). {SIMULATED_NOTICE * metadata.simulated}",
        describe_results(audit, selectors),
        describe_gates(metadata.gates),
    )


def describe_version(
    model: MILModel,
    results: pd.DataFrame,
    gates: Sequence[Verdict],
    audit: AuditTables,
    report_link: str | None,
) -> str:
    """Describe a checkpoint by its own `results` and `gates`, never by a mean over seeds."""
    training, reference = model.card.training, results.iloc[0]
    subject = f"The checkpoint {format_code(model.card.name)}."
    if "seed" in training:
        alpha = f" α={training['alpha']:g}" if training["alpha"] else ""
        configuration = format_code(f"{training['architecture']} {training['objective']}{alpha}")
        subject = f"Seed {training['seed']} of {configuration}, at epoch {training['best_epoch']}."
    split = "test " if audit.metadata.study else ""
    link = f": [open the report]({report_link})" if report_link else ""
    return join_paragraphs(
        f"{subject} It was audited on {reference['slides']:,} {split}slides of "
        f"{reference['patients']:,} patients{link}. " + SIMULATED_NOTICE * audit.metadata.simulated,
        "These results are for this checkpoint alone.",
        format_results(results, reference["metric"]),
        describe_gates(gates),
    )


def describe_usage(model: MILModel, model_uri: str, tracking_uri: str, registry_uri: str) -> str:
    """Return Python code that loads the version at `model_uri` and predicts, from any directory."""
    lines = ["import mlflow", "import numpy as np", ""]
    lines.append(f"mlflow.set_tracking_uri({json.dumps(tracking_uri)})")
    lines.append(f"mlflow.set_registry_uri({json.dumps(registry_uri)})")
    lines.append(f"model = mlflow.pyfunc.load_model({json.dumps(model_uri)})")
    lines.append(
        f"features = np.ones((100, {get_feature_dim(model)}), np.float32)  # one row a patch"
    )
    if model.needs_coords:
        unit = {"um": "micrometres", "px": "level-0 pixels"}.get(str(model.coords_unit))
        lines.append(f"coords = np.zeros((100, 2))  # {unit or 'as in the feature files'}")
    has_code = model.card.source is not None
    model_input = '{"features": features, "coords": coords}' if model.needs_coords else "features"
    lines.append(f"print(model.predict({model_input}))")
    return join_paragraphs(
        "\n".join(["```python", *lines, "```"]),
        f"Loading it runs the code in `artifacts/{SOURCE_DIRECTORY}`." * has_code,
        f"BagShift's commands take it as `--model {model_uri}{' --trust-code' * has_code}`.",
    )


def describe_gates(gates: Sequence[Verdict]) -> str:
    lines = [
        f"- The gate on {format_code(gate.selector)}{_describe_scope(gate)}, with a tolerance "
        f"of {gate.tolerance:g} in {format_code(gate.metric)}: **{gate.verdict}**."
        + (f" {format_code(gate.reason)}" if gate.reason else "")
        for gate in gates
    ]
    return "\n".join(lines) or "No gate was set."


def format_results(
    results: pd.DataFrame, metric: str, gains: Mapping[str, str] | None = None
) -> str:
    header = ["Selector", format_code(metric), "Change [95% CI]"]
    header += ["Gain over the baseline"] if gains else []
    rows = [
        [format_code(selector), format_number(row["mean"]), format_change(row)]
        + ([gains.get(str(selector), "")] if gains else [])
        for selector, row in results.iterrows()
    ]
    return format_table(header, rows)


def format_change(row: pd.Series) -> str:
    estimate, low, high = (format_number(row[column], "+") for column in CHANGE_COLUMNS)
    return f"{estimate} [{low}, {high}]" if low else estimate


def format_number(value: float, sign: str = "") -> str:
    return f"{value:{sign}.3f}" if math.isfinite(value) else ""


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Each cell ends in an em space, because MLflow's pages put no padding between columns."""
    header_line, *lines = (f"| {'&emsp; | '.join(cells)} |" for cells in [header, *rows])
    return "\n".join([header_line, "|" + " :-- |" * len(header), *lines])


def format_code(text: object) -> str:
    """Return users' text as inline code, so that Markdown does not interpret it."""
    return "`" + re.sub(r"[`|\s]+", " ", str(text)) + "`"


def join_paragraphs(*paragraphs: str) -> str:
    return "\n\n".join(paragraph.strip() for paragraph in paragraphs if paragraph)


def _describe_scope(gate: Verdict) -> str:
    part = f" in {format_code(gate.part)}" if gate.part else ""
    return part + ", pooled over the folds" * gate.pooled
