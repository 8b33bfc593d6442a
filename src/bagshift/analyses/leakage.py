"""Data leakage checks for verdicts on a model, a threshold, a plan or a stopping rule."""

from collections.abc import Iterator

from bagshift.analyses.estimator import Estimator
from bagshift.core.errors import format_count, format_names
from bagshift.core.parameters import Parameter
from bagshift.inference.predictions import Predictions
from bagshift.stats.sample import Mask

RULE_LEAKAGE_TABLE = "stopping_leakage"
"""For each selector that contains a stopping rule, that rule's overlap with the audited slides."""


def find_leakage_risks(
    predictions: Predictions, estimator: Estimator, slide_mask: Mask, selector: str
) -> list[str]:
    """Return each reason why the slides in `slide_mask` may not test one model under `selector`."""
    return [
        *_find_unknown_patients(predictions, slide_mask),
        *find_model_leakage(predictions, estimator, slide_mask),
        *_find_rule_leakage(predictions, selector),
    ]


def find_model_leakage(
    predictions: Predictions, estimator: Estimator, slide_mask: Mask
) -> Iterator[str]:
    """Yield why these slides may not be new to the one model that predicted each."""
    settings, slides = estimator.settings, predictions.slide_metadata[slide_mask]
    records = [predictions.models[fold_name][0] for fold_name in slides["part"].unique()]
    leaked_count = sum(
        max(record.leaked_feature_count, 0 if settings.allow_seen else record.leaked_id_count)
        for record in records
    )
    marked_count = 0 if settings.allow_seen else int(slides["split"].isin(["train", "val"]).sum())
    copies = slides["slide_id"][slides["copy_of_split"] != ""]
    missing_files = sorted({name for record in records for name in record.missing_provenance_files})
    has_provenance = predictions.get_model_field("has_complete_provenance")[0, slide_mask]
    if leaked_count:
        yield (
            f"the checkpoint's provenance lists {leaked_count} of the slides as training or "
            "validation slides"
        )
    elif marked_count:
        yield (
            f"the table marks {marked_count} of the slides as training or validation slides, in "
            f"{format_names(predictions.metadata.split_columns)}, so audit the model's own test "
            f"slides, with {Parameter('split', 'test')} and {Parameter('split_column')} or "
            f"{Parameter('splits')}"
        )
    elif len(copies):
        yield (
            f"the features of {format_count(len(copies), 'slide')} ({format_names(copies, 3)}) "
            "equal those of training or validation slides, so exclude these duplicates"
        )
    elif missing_files:
        yield _describe_missing_files("the checkpoint", missing_files)
    elif not (settings.held_out or (has_provenance | (slides["split"] == "test")).all()):
        yield (
            "the slides are not known to be held out, so audit with "
            f"{Parameter('split', 'test')}, or state it with {Parameter('held_out', True)}"
        )
    if repeated := next((record for record in records if record.same_model_as_fold), None):
        yield (
            f"{repeated.fold_name} has the same model as {repeated.same_model_as_fold}, and one "
            "fold's test slides are another's training slides, so give each fold its own "
            "checkpoint, or audit one model on one cohort"
        )


def _find_unknown_patients(predictions: Predictions, slide_mask: Mask) -> Iterator[str]:
    if unknown_count := int((~predictions.slide_metadata["patient_known"][slide_mask]).sum()):
        candidates = predictions.metadata.patient_candidates
        hint = f" (perhaps {format_names(candidates)})" if candidates else ""
        yield (
            f"the patient of {format_count(unknown_count, 'slide')} is unknown, so audit with "
            f"their column as {Parameter('patient_column')}{hint}, or name the slide column "
            "there if each slide is its own patient"
        )


def _find_rule_leakage(predictions: Predictions, selector: str) -> Iterator[str]:
    if (table := predictions.kept.get(RULE_LEAKAGE_TABLE)) is None:
        return
    for row in table[table["selector"] == selector].itertuples():
        if row.calibration_slides:
            yield (
                f"its rule was calibrated on {row.calibration_slides} of the slides, or their "
                "patients"
            )
        elif row.missing_files:
            yield _describe_missing_files("its rule", row.missing_files.split())


def _describe_missing_files(owner: str, file_names: list[str]) -> str:
    return (
        f"the provenance file {format_names(file_names)} is missing or modified, so leakage cannot "
        f"be checked: put it beside {owner}, and audit again"
    )
