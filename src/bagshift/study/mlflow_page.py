"""The title, the description and the metrics of a study run in MLflow."""

import re
from collections.abc import Mapping
from typing import Any

import pandas as pd

from bagshift.report.sections.training import select_gains
from bagshift.results.audit_tables import AuditTables
from bagshift.results.schema import SelectedRun
from bagshift.tracking import descriptions
from bagshift.tracking.audits import get_interval_metrics, get_paired_metrics, list_main_selectors
from bagshift.tracking.descriptions import format_code
from bagshift.tracking.runs import MAX_TEXT_LENGTH

SELECTED_MARK = "★ "
MAX_LISTED_PARTS = 12
BANNER_LENGTH = 300
"""The characters of a description that are reserved for the link to a later study run."""


def format_title(main: AuditTables, architecture: str) -> str:
    """Return the verdict and the choice, such as "gate failed · α=2 matched, seed 1"."""
    choices = _get_selected_runs(main)
    names = [shorten_configuration(choice.configuration, architecture) for choice in choices]
    suffix = f", seed {choices[0].seed}" if len(choices) == 1 else f", {len(choices)} models"
    suffix += " (simulated)" * main.metadata.simulated
    return f"{_format_verdict(main)} · {' / '.join(list(dict.fromkeys(names))[:3])}{suffix}"


def shorten_configuration(configuration: str, architecture: str) -> str:
    """Drop the study's main `architecture` and put alpha first: "α=2 matched"."""
    return re.sub(r"^(.*?) (α=\S+)", r"\2 \1", configuration.removeprefix(f"{architecture} "))


def describe_study(
    main: AuditTables,
    selection: Mapping[str, Any],
    links: Mapping[str, str],
    run_links: Mapping[str, str],
) -> str:
    """Return a study run's description, with the verdict and the links on its first line.

    Args:
        main: the audit on the test slides.
        selection: the content of selection.json.
        links: URLs by their titles.
        run_links: the URL of each training run, by its checkpoint's name.
    """
    choices = [
        (f"{format_code(choice.fold_name)}: " if choice.fold_name else "")
        + f"**{format_code(choice.configuration)}**"
        + "".join(f", {name} {value}" for name, value in choice.settings.items())
        + f", with seed {choice.seed} as the candidate"
        for choice in _get_selected_runs(main)[:MAX_LISTED_PARTS]
    ]
    gains = {
        row["selector"]: descriptions.format_change(row) for _, row in _get_gains(main).iterrows()
    }
    description = descriptions.join_paragraphs(
        f"**{_format_verdict(main).capitalize()}.** "
        + " · ".join(f"[{title}]({link})" for title, link in links.items()),
        f"{SELECTED_MARK}Chosen on validation slides: {'; '.join(choices)}. "
        + descriptions.SIMULATED_NOTICE * main.metadata.simulated,
        descriptions.describe_gates(main.metadata.gates) if main.metadata.gates else "",
        descriptions.describe_results(main, list_main_selectors(main), gains),
        _format_trials(selection, run_links),
    )
    max_length = MAX_TEXT_LENGTH - BANNER_LENGTH
    if len(description) <= max_length:
        return description
    return description[:max_length].rpartition("\n")[0] + "\n\nTraining runs lists the others."


def get_metrics(audit: AuditTables) -> dict[str, float]:
    """Return an audit's metrics: `test_` for the mean over seeds, and `candidate_` for one seed."""
    metric, selectors = audit.metadata.primary_metric, list_main_selectors(audit)
    metrics = get_paired_metrics(descriptions.get_mean_results(audit, selectors), f"test_{metric}")
    if candidate := descriptions.find_candidate(audit):
        results = descriptions.get_seed_results(audit, selectors, candidate)
        metrics |= get_paired_metrics(results, f"candidate_{metric}")
    for _, row in _get_gains(audit).iterrows():
        metrics |= get_interval_metrics(f"test_{metric}_gain/{row['selector']}", row)
    if "stopping" in audit.tables:
        metrics["test_patches_saved"] = audit.tables["stopping"]["saving"].iloc[0]
    return metrics


def _get_selected_runs(audit: AuditTables) -> list[SelectedRun]:
    assert audit.metadata.study is not None
    return audit.metadata.study.selected


def _format_verdict(main: AuditTables) -> str:
    gates = main.metadata.gates
    return f"gate {descriptions.summarize_gates(gates)}" if gates else "no gate"


def _format_trials(selection: Mapping[str, Any], run_links: Mapping[str, str]) -> str:
    rows = []
    for part, choice in selection.items():
        for trial in choice["trials"]:
            is_selected = trial["configuration"] == choice["tuned"][choice["configuration"]]
            name = format_code(f"{part} {trial['configuration']}".strip())
            seed_links = (
                f"[{seed}]({run_links[file].partition('?')[0]})"
                for seed, file in zip(trial["seeds"], trial["checkpoints"], strict=True)
            )
            score = descriptions.format_number(trial["score"])
            rows.append([SELECTED_MARK * is_selected + name, score, ", ".join(seed_links)])
    return descriptions.format_table(["Trial", "Validation score", "Runs, by seed"], rows)


def _get_gains(audit: AuditTables) -> pd.DataFrame:
    """Return by policy the chosen configuration's primary metric less its baseline's."""
    configurations = {choice.configuration for choice in _get_selected_runs(audit)}
    if "comparisons" not in audit.tables or len(configurations) > 1:
        return pd.DataFrame()
    gains = select_gains(audit.tables, audit.metadata.primary_metric)
    return gains[gains["configuration"].isin(configurations)]
