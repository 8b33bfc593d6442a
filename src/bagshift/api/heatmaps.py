"""`heatmap`, which explains one slide's prediction by patch."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from bagshift.analyses.attribution import attribute_slide
from bagshift.api.keywords import document_keywords
from bagshift.api.one_slide import encode_slide, make_decision_fold
from bagshift.core.device_names import parse_device_name
from bagshift.core.devices import resolve_device
from bagshift.core.errors import InputError, suggest_name
from bagshift.core.progress import track_progress
from bagshift.data.bag import Bag, require_bag
from bagshift.data.cohort import Cohort
from bagshift.data.feature_spec import FeatureSpec
from bagshift.models.checkpoint import hash_weights
from bagshift.parallel import map_in_threads
from bagshift.report.heatmaps import Heatmap
from bagshift.tasks.base import Task


@document_keywords
def heatmap(
    model: Any,
    bag: Bag,
    *,
    label: int | str | None = None,
    classes: list[str] | None = None,
    task: str | Task | None = None,
    output: int | None = None,
    threshold: float | None = None,
    positive: str | None = None,
    device: str = "auto",
) -> Heatmap:
    """Return each patch's attention, and its contribution to the decision where that is exact.

    Args:
        model: as for `audit`, but only one.
        bag: one slide, or one patient's slides.
        label: the name or index of the decision to explain. By default, the predicted one.
        classes: the names of the model's outputs, if it records none.
        threshold: where the model decides: a probability, a value or a risk.

    Returns:
        The table of patches, which can be plotted or saved for QuPath.

    Raises:
        InputError: if the model has no per-patch attention, and is not a sum over patches.
    """
    cohort = Cohort.of([require_bag(bag)], classes=classes)
    [result] = iter_heatmaps(model, cohort, label, task, output, threshold, positive, device)
    return result


def iter_heatmaps(
    model: Any,
    cohort: Cohort,
    label: int | str | None = None,
    task: str | Task | None = None,
    output: int | None = None,
    threshold: float | None = None,
    positive: str | None = None,
    device: str = "auto",
) -> Iterator[Heatmap]:
    """Yield the `heatmap` of each bag of `cohort`."""
    fold = make_decision_fold(model, cohort, label, task, output, threshold, positive)
    decisions = fold.get_decision_task(0).decisions
    if isinstance(label, str) and label not in decisions:
        hint = suggest_name(label, decisions) if decisions else "This task makes no decision."
        raise InputError(f"{label!r} is not a decision. {hint}", parameter="label")
    label_index = decisions.index(label) if isinstance(label, str) else label
    device = parse_device_name(device)
    model = fold.models[0].to_device(resolve_device(device), device != "auto")
    fold = replace(fold, models=[model])
    model_id = f"{model.card.name} {(hash_weights(model) or '')[:16]}".strip()
    bags = map_in_threads(cohort.__getitem__, cohort.ids, 1)
    for bag in track_progress(bags, "Heatmaps" if len(cohort) > 1 else "", len(cohort)):
        FeatureSpec.from_bag(bag).check_same_cohort(bag.id, fold.feature_specs, same_tiling=False)
        attribution = attribute_slide(encode_slide(fold, bag), label_index)
        yield Heatmap.from_attribution(attribution, bag, model_id)
