"""Upgrades of stored formats. Each runs on load, so other modules see only the current format."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bagshift.core.atomic_io import write_text
from bagshift.core.hashing import hash_json
from bagshift.data.provenance import Provenance
from bagshift.data.tables.patients import find_patient_candidates, parse_barcode_patient
from bagshift.data.tables.splits import infer_split_ranks
from bagshift.data.tissue_grid import TissueGrid

type Json = dict[str, Any]
type Tables = dict[str, pd.DataFrame]

KEPT_TABLES_OF_AUDIT_1 = (
    *("examples", "patches", "lesion_overlaps", "plan_curve"),
    *("scan", "scan_metrics", "scan_contrasts", "blind_spots"),
)
MISSING_GROUP_OF_AUDIT_3 = "(missing)"


def upgrade_store_1(table: pd.DataFrame, settings: Json) -> tuple[pd.DataFrame, Json]:
    """Upgrade format 1, which used the slide id for an unknown patient and said so in a note."""
    is_placeholder = table["patient_id"] == table["slide_id"]
    has_patient_column = "patient_id" in settings["origins"] or not is_placeholder.all()
    has_gaps = any("with no patient" in note for note in settings["notes"])
    barcodes = table["slide_id"].map(parse_barcode_patient)
    has_barcode = is_placeholder & (barcodes != "")
    table = table.assign(patient_id=table["patient_id"].mask(has_barcode, barcodes))
    is_unknown = is_placeholder & ~has_barcode & (has_gaps or not has_patient_column)
    obsolete_phrases = () if is_unknown.any() else ("No patient column", "with no patient")
    other_splits = infer_split_ranks(table)
    return table, settings | {
        "task": None,
        "bag": "slide",
        "notes": [
            note
            for note in settings["notes"]
            if not any(phrase in note for phrase in obsolete_phrases)
        ],
        "unknown_patients": table["slide_id"][is_unknown].tolist(),
        "patient_candidates": find_patient_candidates(table.drop(columns=other_splits.columns)),
        "other_splits": other_splits,
    }


def upgrade_checkpoint(header: Json, directory: Path) -> Provenance:
    """Upgrade a checkpoint's `header` in place, and return its provenance.

    Formats 1 and 2 held the provenance's hashes in the header, as `card.trained_on`.
    """
    if header["format"] < 3:
        return Provenance(frozenset(header["card"].pop("trained_on")))
    return Provenance.read_sidecars(directory, header["provenance"])


def upgrade_rule(content: Json, directory: Path) -> Json:
    """Return the fields of a `Rule`, from the `content` of its file in `directory`.

    Format 1 held the provenance's hashes as `slides`, and recorded no patch size or input range.
    """
    fields = dict(content)
    if fields.pop("format") >= 2:
        return fields | {
            "provenance": Provenance.read_sidecars(directory, fields.get("provenance", ()))
        }
    spec = {
        "feature_dim": fields.pop("n_features", None),
        "extraction": fields.pop("extraction", None),
    }
    provenance = Provenance(frozenset(fields.pop("slides", "").split()))
    return fields | {"feature_spec": spec, "provenance": provenance}


def upgrade_audit(format_version: int, summary: Json, tables: Tables) -> None:
    """Upgrade a saved audit or comparison in place."""
    if "compared" in summary:
        summary.setdefault("task_settings", _get_basic_task_settings(summary))
        _add_comparison_columns(tables)
        return
    # Release 0.2.0 saved an audit of format 1 again without upgrading it.
    if "pass" not in summary:
        _upgrade_audit_1(summary, tables)
    if format_version < 3:
        _upgrade_audit_2(summary, tables)


def _add_comparison_columns(tables: Tables) -> None:
    """Formats 1 and 2 have no intervals of the compared scores, and no p-values."""
    added_columns = {"configurations": ("low", "high"), "comparisons": ("p_value", "p_adjusted")}
    for name in added_columns.keys() & tables.keys():
        missing = [column for column in added_columns[name] if column not in tables[name]]
        tables[name] = tables[name].assign(**dict.fromkeys(missing, np.nan))


def _get_basic_task_settings(summary: Json) -> Json:
    return {
        "classes": summary["classes"],
        "groups": summary["class_groups"],
        "positive": summary["positive_class"],
    }


def _upgrade_audit_1(summary: Json, tables: Tables) -> None:
    """Format 1 has probabilities but no logits, and records provenance only in `notes`."""
    notes, slides, predictions = " ".join(summary["notes"]), tables["slides"], tables["predictions"]
    scores = predictions.filter(regex=r"^(prob_\d+|hit|cosine)$")
    if "prob_0" in scores:
        with np.errstate(divide="ignore"):
            logits = np.log(scores).rename(columns=lambda name: name.replace("prob", "logit"))
        tables["predictions"] = predictions.join(logits).assign(
            decision=scores.to_numpy().argmax(axis=1)
        )
    is_reference = predictions["selector"].eq("reference") & predictions["model"].eq(
        predictions["model"].iloc[0]
    )
    score_texts = scores[is_reference].astype(str).agg(" ".join, axis=1)
    score_texts.index = predictions["slide_id"][is_reference]
    ids = slides["slide_id"]
    tables["slide_facts"] = slides[["slide_id", "n_stored", "n_reference"]].assign(
        part="",
        patient_known=ids != slides["patient_id"],
        split="",
        step_inferred=False,
        simulated=summary["simulated"],
        fingerprint=summary["input_fingerprint"],
        likeness=ids.map(score_texts) if "equal another slide's" in notes else ids,
        geometry="",
    )
    leaked = re.search(r"(\d+) of these slides are training or validation", notes)
    overrides: Json = {"part": "", "group": "", "seen_features": int(leaked[1]) if leaked else 0}
    # Its slides do not say which fold they belong to, so its folds become one that is pooled.
    if len({model["part"] for model in summary["models"]}) > 1:
        overrides |= {"candidate": False, "weights_hash": None}
    summary["models"] = list({m["name"]: m | overrides for m in summary["models"]}.values())
    summary.setdefault("seeds", [model["name"] for model in summary["models"]])
    for gate in summary["gates"]:  # It tested the lower end of one metric's interval.
        gate.setdefault("bound", gate["low"])
        gate.setdefault("metrics", [gate | {"patients": None}])
    if (plan := tables.get("plan")) is not None and "test_bound" not in plan:
        tables["plan"] = plan.assign(
            test_metric=summary["primary_metric"], test_bound=plan["test_low"]
        )
    selectors, pairs = tables["selectors"], tables["contrasts"][["selector", "baseline"]]
    summary["task_settings"] = _get_basic_task_settings(summary)
    summary.setdefault("patients_known", not slides["patient_id"].equals(ids))
    summary.setdefault("strata", summary["settings"]["strata"])
    summary["pass"] = {
        "settings": {
            key: value for key, value in summary["settings"].items() if key != "selectors"
        },
        "pairs": pairs.drop_duplicates().to_numpy().tolist(),
        "controls": dict(selectors[selectors["control"] != ""][["selector", "control"]].values),
        "notes": [
            "This audit was saved in format 1, which holds probabilities and no logits. Slides "
            "whose probabilities rounded to 0 or 1 tie in AUROC, and a scan's metrics are those "
            "of the original settings. Audit again to correct both.",
            *(f"When it was saved: {note}" for note in summary["notes"]),
        ],
        "kept": [name for name in KEPT_TABLES_OF_AUDIT_1 if name in tables],
    }


def _upgrade_audit_2(summary: Json, tables: Tables) -> None:
    """Format 2 did not look for copied files, repeated fold models or nested stopping rules."""
    summary["kept_tables"] = summary["pass"].pop("kept")
    if "slide_maps" not in tables and (maps := rebuild_slide_maps(tables)):
        tables["slide_maps"] = pd.DataFrame(maps)
        summary["kept_tables"].append("slide_maps")
    tables["slide_facts"] = tables["slide_facts"].assign(copy_of_split="")
    _add_comparison_columns(tables)
    for name in [name for name in tables if name.startswith(("breakdown_", "stage_"))]:
        groups = tables[name]["value"].replace(r"^\s*$", MISSING_GROUP_OF_AUDIT_3, regex=True)
        tables[name] = tables[name].assign(value=groups.fillna(MISSING_GROUP_OF_AUDIT_3))
    first_folds: dict[tuple[str, str], str] = {}
    for model in (model for model in summary["models"] if model["weights_hash"]):
        first_fold = first_folds.setdefault((model["group"], model["weights_hash"]), model["part"])
        model["same_model_as_fold"] = None if first_fold == model["part"] else first_fold
    if summary["task"] == "survival":
        _infer_stored_thresholds(summary["models"], tables)
    rules = tables.get("stopping_rules", pd.DataFrame(columns=["selector", "calibration_slides"]))
    leaked_counts = dict(zip(rules["selector"], rules["calibration_slides"], strict=True))
    rows = [
        # A rule that was only nested was not checked. A missing file marks it as unverified.
        (selector, rule, leaked_counts.get(rule, 0), "" if rule in leaked_counts else "rule.json")
        for selector in tables["predictions"]["selector"].unique()
        for rule in re.findall(r"adaptive\([^()]*\)", selector)
    ]
    if rows:
        columns = ["selector", "rule", "calibration_slides", "missing_files"]
        tables["stopping_leakage"] = pd.DataFrame(rows, columns=columns)
        summary["kept_tables"].append("stopping_leakage")


def rebuild_slide_maps(tables: Tables) -> list[Json]:
    """Return rows of `slide_maps`, which format 1 lacks, for the scanned and example slides."""
    rows, scanned = {}, {}
    if "blind_spots" in tables:
        for slide_id, anchors in tables["blind_spots"].groupby("slide_id"):
            corners = anchors[["x", "y"]].to_numpy(float)
            grid, _ = TissueGrid.from_patches([(corners, anchors["side"].iloc[0])])
            scanned[slide_id], rows[slide_id] = (anchors["row"].to_numpy(), corners), grid.to_row()
    for example in tables["examples"].to_dict("records") if "patches" in tables else []:
        slide_id = example["slide_id"]
        patches = tables["patches"][tables["patches"]["slide_id"] == slide_id]
        corners = patches[["x", "y"]].to_numpy(float)
        if slide_id in scanned and (corners[scanned[slide_id][0]] != scanned[slide_id][1]).any():
            continue  # The two tables use different units.
        grid, cells = TissueGrid.from_patches([(corners, example["side"])])
        masks = patches.drop(columns=["slide_id", "x", "y"]).rename(columns={"tumour": "lesions"})
        layers = {name: grid.pack_layer(cells[mask.to_numpy(bool)]) for name, mask in masks.items()}
        rows[slide_id] = grid.to_row() | layers
    return [{"slide_id": slide_id} | row for slide_id, row in rows.items()]


def _infer_stored_thresholds(models: list[Json], tables: Tables) -> None:
    """Format 2 did not record whether a threshold was the checkpoint's, or the median risk."""
    rows = tables["predictions"].query("selector == 'reference'")
    rows = rows.merge(tables["slide_facts"][["slide_id", "part"]])
    medians = rows.groupby(["part", "model"])["value"].median()
    for model in models:
        median = medians[model["part"], model["name"]]
        model["has_stored_threshold"] = not np.isclose(model["threshold"], median)


def write_study_stamps(dvc_yaml: Path, inputs: Json) -> None:
    """Write the files that release 0.1.0's dvc.yaml watches in place of entries of inputs.json."""
    if not (dvc_yaml.exists() and "work/stamps/" in dvc_yaml.read_text("utf-8")):
        return
    entries_by_stamp = {
        "sources": ("preparation",),
        "cohorts": ("cohorts", "splitting"),
        "needs": ("splitting",),
        "training": ("training",),
        "evaluation": ("test_labels", "training", "audit"),
    }
    for name, keys in entries_by_stamp.items():
        write_text(dvc_yaml.parent / "work/stamps" / name, hash_json([inputs[key] for key in keys]))
