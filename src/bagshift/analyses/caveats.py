"""Warnings about an audit's inputs, which become its notes."""

from collections import Counter
from collections.abc import Iterator

from bagshift.analyses.base import Analysis
from bagshift.analyses.class_order import find_better_class_order
from bagshift.analyses.estimator import Estimator
from bagshift.analyses.leakage import find_model_leakage
from bagshift.core.errors import format_count, format_names
from bagshift.core.parameters import Parameter
from bagshift.data.tables.labels import is_index
from bagshift.inference.predictions import REFERENCE, Predictions


class Caveats(Analysis):
    def notes(self, predictions: Predictions, estimator: Estimator) -> list[str]:
        model_count, notes = len(predictions.model_names), list[str]()
        models = [predictions.select_models([index]) for index in range(model_count)]
        if estimator.labelled:
            for model in models:
                notes += _describe_skill(model, estimator, model_count > 1)
            notes += [
                f"Possible data leakage, which would inflate every metric: {risk}."
                for model in models
                for risk in find_model_leakage(model, estimator, estimator.all_slides)
            ]
        notes += [
            *_describe_models(predictions),
            *predictions.metadata.notes,
            *_describe_slides(predictions, estimator),
        ]
        return list(dict.fromkeys(notes))


def _describe_skill(model: Predictions, estimator: Estimator, name_model: bool) -> Iterator[str]:
    of_model = f" of {model.model_names[0]}" if name_model else ""
    slide_mask, primary, task = estimator.all_slides, estimator.primary, estimator.task
    chance_level = estimator.compute_chance_level(slide_mask)
    if order := find_better_class_order(model, estimator, slide_mask):
        yield (
            f"The outputs{of_model} fit the labels significantly better with the classes in the "
            f"order {format_names(order, 20)}. Check {Parameter('classes')} and the labels before "
            "using these results."
        )
    elif estimator.compute_point_estimate(model, REFERENCE, primary) <= chance_level:
        yield (
            f"The reference {primary.title}{of_model} is no better than chance, so its changes "
            "are uninformative. Check the label column and the features' encoder."
        )
    elif task.decisions and len(decisions := set(model.get_scores(REFERENCE).decisions.flat)) == 1:
        yield (
            f"On every reference view the decision{of_model} is "
            f"{task.decisions[decisions.pop()]!r}. If the model is deployed at a threshold, give "
            f"it with {Parameter('threshold')}."
        )


def _describe_models(predictions: Predictions) -> Iterator[str]:
    records, cap = next(iter(predictions.models.values())), predictions.metadata.settings.cap
    hash_counts = Counter(record.weights_hash for record in records)
    if repeated := [value[:12] for value, count in hash_counts.items() if value and count > 1]:
        yield f"The same weights ({format_names(repeated)}) count as several seeds."
    if not (training_cap := records[0].training.get("cap")):
        return
    slides = predictions.slide_metadata
    if larger_count := int((slides["n_reference"] > training_cap).sum()):
        yield (
            f"The model trained on at most {training_cap} patches per slide, and {larger_count} "
            f"reference bags here are larger. For the reference view of its study, give "
            f"{Parameter('cap', training_cap)}."
        )
    elif cap == training_cap and (slides["n_stored"] > cap).any():
        yield f"A reference bag holds at most {cap} patches, as in the model's training."


def _describe_slides(predictions: Predictions, estimator: Estimator) -> Iterator[str]:
    slides, task = predictions.slide_metadata.drop_duplicates("slide_id"), estimator.task
    if len(copies := slides["slide_id"][slides["likeness"].duplicated()]):
        yield (
            f"The features of {format_names(copies, 3)} equal another slide's. Such duplicates "
            "count once, and as one patient."
        )
    if repeat_count := len(predictions.slide_metadata) - len(slides):
        yield (
            f"The folds' test sets overlap, in {format_count(repeat_count, 'prediction')}. A "
            "slide's predictions share one weight, so it counts once."
        )
    if inferred_count := int(slides["step_inferred"].sum()):
        yield f"The grid step of {inferred_count} slides was inferred from their coordinates."
    if len(estimator.targets) > 1 and (absent := task.find_missing_classes(estimator.targets)):
        yield (
            f"No slide has the class {format_names(absent)}, which the model predicts. Check the "
            "labels."
        )
    if (
        task.has_positive_class
        and not estimator.settings.positive
        and not is_index(task.classes[0])
    ):
        yield (
            f"{task.classes[task.positive]!r} counts as positive. {Parameter('positive')} "
            "changes that."
        )
