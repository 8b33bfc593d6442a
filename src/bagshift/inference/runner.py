"""Inference over folds: each slide is read once, for all selectors and analyses."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from bagshift.config.audit import AuditSettings
from bagshift.inference.folds import Fold, build_slide_tables, deduplicate_names
from bagshift.inference.leakage import count_leaked_ids
from bagshift.inference.lesion_overlap import LesionReader
from bagshift.inference.predictions import UNCAPPED, Predictions
from bagshift.inference.records import InferenceMetadata, ModelRecord
from bagshift.parallel import Compute
from bagshift.selection.base import Selector
from bagshift.selection.presets import REFERENCE, list_contrast_pairs
from bagshift.stats.sample import Floats

if TYPE_CHECKING:
    from bagshift.inference.slide_processor import SlideHook, SlideResult


def run_inference(
    folds: Sequence[Fold],
    selectors: Sequence[Selector],
    settings: AuditSettings,
    compute: Compute,
    hooks: Sequence[SlideHook] = (),
    read_lesions: LesionReader | None = None,
    title: str = "Auditing",
) -> Predictions:
    """Return every model's outputs on every view of every slide, with the hooks' tables.

    Raises:
        InputError: if a file is unreadable, if a model trained on a slide's features, or if the
            features are not of one kind, or not of the kind that a model was trained on.
    """
    # These import torch, which takes seconds, and analyses of saved predictions do not need it.
    from bagshift.inference.slide_processor import SlideProcessor
    from bagshift.inference.streaming import stream_slides
    from bagshift.models.base import SharingFailed

    draw_counts = {
        selector: 1 if selector == REFERENCE else settings.draws for selector in selectors
    }
    processor = SlideProcessor(draw_counts, settings, hooks, read_lesions)
    thread_safe = all(s.thread_safe for s in selectors) and all(hook.thread_safe for hook in hooks)

    cohort_specs = {key: spec for fold in folds for key, spec in fold.feature_specs.items()}

    def process_fold(fold: Fold) -> list[SlideResult]:
        results = []
        for slide_id, result in stream_slides(processor, fold, compute, title, thread_safe):
            result.feature_spec.check_same_cohort(slide_id, cohort_specs)
            for model in fold.models:
                result.feature_spec.check_model(slide_id, model.card.feature_spec, model.card.name)
            results.append(result)
        fold.feature_specs.update(cohort_specs)
        return results

    try:
        results_by_fold = list(map(process_fold, folds))
    except SharingFailed as failure:
        folds = [
            replace(fold, models=[model.without_sharing(str(failure)) for model in fold.models])
            for fold in folds
        ]
        results_by_fold = list(map(process_fold, folds))

    slides, slide_metadata = build_slide_tables(folds, settings.columns)
    results = [result for fold_results in results_by_fold for result in fold_results]
    results = [results[index] for index in slides.index]
    draws_by_name = {str(selector): count for selector, count in draw_counts.items()}
    draws_by_name |= {UNCAPPED: 1} if settings.cap_check else {}

    def split_by_selector(arrays: list[Floats]) -> dict[str, Floats]:
        offsets = np.cumsum(list(draws_by_name.values()))[:-1]
        return dict(zip(draws_by_name, np.split(np.stack(arrays, 2), offsets, 1), strict=True))

    task, patients = folds[0].task, pd.factorize(slides["patient_id"])[0]
    predictions = Predictions(
        task=task,
        slides=slides.reset_index(drop=True),
        slide_metadata=slide_metadata.join(pd.DataFrame(result.metadata for result in results)),
        outputs=task.finalize_outputs(split_by_selector([r.outputs for r in results]), patients),
        views=split_by_selector([result.views for result in results]),
        models=_record_models(folds, results_by_fold),
        metadata=_record_inputs(folds, selectors, settings),
    ).with_default_thresholds()
    for index, hook in enumerate(hooks):
        predictions.kept.update(hook.keep([r.hook_results[index] for r in results], predictions))
    return predictions


def _record_models(
    folds: Sequence[Fold], results_by_fold: Sequence[Sequence[SlideResult]]
) -> dict[str, list[ModelRecord]]:
    from bagshift.models.checkpoint import hash_weights

    all_names = [name for fold in folds for name in fold.model_names]
    slide_ids = [slide_id for fold in folds for slide_id in fold.cohort.ids]
    if len(set(slide_ids)) < len(slide_ids):  # Only the name then identifies a slide's row.
        all_names = deduplicate_names(all_names)
    names, first_folds = iter(all_names), dict[object, str]()

    def iter_records(fold: Fold, results: Sequence[SlideResult]) -> Iterator[ModelRecord]:
        for index, model in enumerate(fold.models):
            card, weights_hash = model.card, hash_weights(model)
            identity = fold.group, weights_hash or id(getattr(model, "function", model))
            first_fold = first_folds.setdefault(identity, fold.name)
            yield ModelRecord(
                name=next(names),
                fold_name=fold.name,
                group=fold.group,
                weights_hash=weights_hash,
                candidate=index == fold.candidate,
                threshold=fold.get_decision_task(index).to_dict().get("threshold"),
                has_stored_threshold=card.threshold is not None,
                training={key: value for key, value in card.training.items() if key != "history"},
                execution=results[0].execution[index],
                leaked_feature_count=sum(result.is_leaked[index] for result in results),
                leaked_id_count=count_leaked_ids(card.provenance, fold.cohort),
                has_complete_provenance=card.provenance.is_complete,
                missing_provenance_files=card.provenance.missing_files,
                same_model_as_fold=None if first_fold == fold.name else first_fold,
            )

    return {
        fold.name: list(iter_records(fold, results))
        for fold, results in zip(folds, results_by_fold, strict=True)
    }


def _record_inputs(
    folds: Sequence[Fold], selectors: Sequence[Selector], settings: AuditSettings
) -> InferenceMetadata:
    cohorts = [fold.cohort for fold in folds]

    def collect_distinct(attribute: str) -> list[str]:
        return list(
            dict.fromkeys(text for cohort in cohorts for text in getattr(cohort, attribute))
        )

    pairs = [
        (str(selector), str(baseline)) for selector, baseline in list_contrast_pairs(selectors)
    ]
    return InferenceMetadata(
        settings=settings,
        pairs=pairs + ([(UNCAPPED, str(REFERENCE))] if settings.cap_check else []),
        controls={str(s): str(s.control) for s in selectors if s.control in selectors},
        origins=dict(cohorts[0].origins),
        notes=collect_distinct("notes"),
        patient_candidates=collect_distinct("patient_candidates"),
        split_columns=collect_distinct("split_columns"),
        has_explicit_split=cohorts[0].has_explicit_split,
        bag=cohorts[0].bag,
    )
