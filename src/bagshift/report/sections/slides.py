"""The slide explorer's table, most fragile slide first, for the mapped model."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from bagshift.report.audit_index import IndexedAudit
from bagshift.report.explorer import SlideExplorer, list_mapped_selectors
from bagshift.report.formatting import format_percent
from bagshift.report.maps import WindowLegend, rank_scanned_slides
from bagshift.report.sections import Content, section
from bagshift.report.selectors import REFERENCE
from bagshift.report.views import ViewTable, describe_mapped_model, filter_mapped_model
from bagshift.results.schema import name_groups

MAX_SELECTORS = 3
SCANNED = "Scanned windows"
WORST = "Worst window"
DELETIONS = "Deletions to flip"
SHIFT = "Largest shift"


@section(lambda audit: f"{audit.bag_noun.title()} explorer", order=5, folded=False)
def slides(audit: IndexedAudit) -> Content:
    yield build_explorer(audit)


def build_explorer(audit: IndexedAudit) -> SlideExplorer:
    table = audit.tables["slides"].set_index("slide_id")
    frame = pd.DataFrame({audit.bag_noun.title(): table.index}, index=table.index)
    if (table["patient_id"] != table.index).any():
        frame["Patient"] = table["patient_id"]
    if audit.metadata.labelled and "label" in table:
        numbers = pd.to_numeric(table["label"], errors="coerce")
        is_categorical = audit.task.classes or numbers.isna().any()
        frame["Label"] = table["label"].astype(str) if is_categorical else numbers.astype(float)
    if "survival_time" in table:
        events = np.where(table["survival_event"] == 1, "Event", "Censored")
        frame = frame.assign(Time=table["survival_time"], Outcome=events)
    frame = frame.join(tabulate_outputs(ViewTable.from_mapped_model(audit, REFERENCE)))
    rank_column_index = len(frame.columns)
    frame[audit.patch_noun.title()] = table["n_reference"]

    changes = {
        selector: compute_slide_changes(audit, selector)
        for selector in audit.select_largest_changes(MAX_SELECTORS)
    }
    flips = {
        selector: change["flipped"] for selector, change in changes.items() if "flipped" in change
    }
    frame = frame.assign(**flips)
    order, notes = [frame[list(flips)].max(axis=1)], []
    if len(audit.metadata.models) > 1:
        notes.append(f"These are the predictions of {describe_mapped_model(audit)}.")
    if flips:
        notes.append("Under a selector: the flip rate over its draws.")
    if shifts := {
        selector: change["shift"] for selector, change in changes.items() if "shift" in change
    }:
        values = pd.DataFrame(shifts, frame.index).to_numpy()
        frame[SHIFT] = values[np.arange(len(frame)), np.nan_to_num(np.abs(values)).argmax(axis=1)]
        order.append(frame[SHIFT].abs())
        subject = "probability, in pp" if "Probability" in frame else audit.task.columns[0]
        notes.append(f"{SHIFT}: the largest of their mean changes in the {subject}.")
    ranking = frame.index[np.lexsort([-key.fillna(0).to_numpy(float) for key in order[::-1]])]
    if "scan" in audit.tables:
        scanned = rank_scanned_slides(audit)
        ranking = scanned.index.union(ranking, sort=False)
        if (key := WindowLegend.from_audit(audit)).has_decisions:
            frame.insert(rank_column_index, SCANNED, scanned["flips"])
            notes.append(
                f"{SCANNED}: the fraction that flip the {audit.decision_noun}. It ranks the list."
            )
        else:
            frame.insert(rank_column_index, WORST, -scanned["margin"])
            notes.append(f"{WORST}: how far it is from {key.target_name}. It ranks the list.")
    if "certified" in audit.tables:
        deletions = filter_mapped_model(audit, audit.tables["scan"]).groupby("slide_id")[
            "deletions_to_flip"
        ]
        frame[DELETIONS] = deletions.min().astype(float).fillna(np.inf)
        notes.append(f"{DELETIONS}: the fewest deleted patches that can flip it.")

    filters = [name for name in ("Label", "Outcome", "Prediction") if name in frame]
    filters = [name for name in filters if frame[name].dtype.kind not in "if"]
    for column in dict.fromkeys(filter(None, [*audit.settings.by, audit.settings.stage])):
        if column in table and column != "label":
            filters.append(f"{column} (table)" if column in frame else column)
            frame[filters[-1]] = name_groups(table[column])
    fraction_columns = [name for name in ("Probability", *flips, SCANNED) if name in frame]
    outcomes = pd.DataFrame(
        {
            selector: describe_first_draw(audit, selector)
            for selector in list_mapped_selectors(audit)
        }
    )
    frame = frame.loc[ranking].reset_index(drop=True)
    frame.insert(1, "Rank", frame.index + 1)
    shift_columns = [SHIFT] if SHIFT in frame and "Probability" in frame else []
    return SlideExplorer(
        audit, frame, fraction_columns, shift_columns, filters, outcomes, " ".join(notes)
    )


def tabulate_outputs(views: ViewTable) -> pd.DataFrame:
    """Return, by slide, the view's decision, probability and value, if the task has them."""
    audit, columns = views.audit, dict[str, Any]()
    if audit.decisions:
        columns["Prediction"] = np.array(audit.decisions)[views.decisions]
    if audit.task.classes:
        columns["Probability"] = views.get_probabilities(views.decisions)
    elif len(audit.task.columns) == 1:
        columns["Value"] = views.values
    return pd.DataFrame(columns, index=views.rows["slide_id"])


def compute_slide_changes(audit: IndexedAudit, selector: str) -> pd.DataFrame:
    """Return each slide's flip rate and mean shift from the reference view."""
    views, columns = ViewTable.from_mapped_model(audit, selector), {}
    if "hit" in views.rows:
        columns["flipped"] = np.abs(views.compute_shifts())
    else:
        columns["shift"] = views.compute_shifts()
    if audit.decisions:
        columns["flipped"] = 1.0 * (views.decisions != views.reference.decisions)
    return pd.DataFrame(columns).groupby(views.rows["slide_id"].to_numpy()).mean()


def describe_first_draw(audit: IndexedAudit, selector: str) -> pd.Series:
    """Describe, by slide, the prediction for the view that the map shows."""
    views = ViewTable.from_mapped_model(audit, selector, draw=0)
    counts = views.rows.set_index("slide_id")["n_patches"]
    texts = counts.map(lambda count: f"{count:,} {audit.patch_noun}").astype(object)
    formatters: dict[str, Callable[[Any], str]] = {
        "Prediction": ", predicted “{}”".format,
        "Probability": lambda fraction: f" with probability {format_percent(fraction)}",
        "Value": ", value {:.4g}".format,
    }
    for name, values in tabulate_outputs(views).items():
        texts += values.map(formatters[name]).astype(object)
    return texts
