"""`scan` and `certify`, which take one slide."""

from typing import Any

from bagshift.analyses.certificates import (
    Certificate,
    can_certify,
    certify_slide,
)
from bagshift.analyses.scan import NO_CERTIFICATE_MESSAGE
from bagshift.analyses.thresholds import resolve_thresholds
from bagshift.analyses.windows import scan_slide
from bagshift.api.keywords import document_keywords
from bagshift.config.audit import AuditSettings, ScanSettings
from bagshift.core.errors import InputError
from bagshift.data.bag import Bag
from bagshift.data.cohort import Cohort
from bagshift.early_exit.predictor import check_bag
from bagshift.inference.encoded_slide import EncodedSlide
from bagshift.inference.fold_factory import make_fold
from bagshift.inference.folds import Fold
from bagshift.models.base import MILModel
from bagshift.parallel import Compute
from bagshift.report.results import ScanResult
from bagshift.tasks.base import Task


@document_keywords
def scan(
    model: Any,
    bag: Bag,
    size: int = 128,
    *,
    label: int | None = None,
    anchors: int = 256,
    task: str | Task | None = None,
    output: int | None = None,
    threshold: float | None = None,
    positive: str | None = None,
) -> ScanResult:
    """Predict on `window(size)` at every anchor of one slide.

    A model whose windows each cost a forward pass scans a sample, and `exact` is then False.

    Args:
        model: as for `audit`, but only one.
        bag: one slide.
        label: the index of the class to measure margins for. By default, the predicted one.

    Returns:
        Each window's outputs and margin, which can be plotted or saved for QuPath.

    Raises:
        InputError: if the bag has no coordinates, or the task makes no single prediction.
    """
    settings = ScanSettings.parse({"size": size, "anchors": anchors})
    fold = make_decision_fold(model, Cohort.of([bag]), label, task, output, threshold, positive)
    slide = encode_slide(fold, bag)
    if not slide.fold.task.is_scannable:
        raise InputError(f"A scan needs a scalar prediction, which {slide.fold.task.kind} lacks.")
    [slide_scan] = scan_slide(slide, settings, label)
    slide.fold.models[0].confirm_sharing()
    return ScanResult.of(slide_scan, bag)


@document_keywords
def certify(
    model: Any,
    bag: Bag,
    size: int = 128,
    label: int | None = None,
    *,
    task: str | Task | None = None,
    output: int | None = None,
    threshold: float | None = None,
    positive: str | None = None,
) -> Certificate:
    """Find the worst view of `size` patches, and the fewest lost patches that change the decision.

    For a model of one value, it also gives the lowest and highest that such a view can reach.

    Args:
        model: one with a single attention weight a patch and a linear head.
        bag: one slide.
        size: patches in a view.
        label: the index of the class whose margin is certified. By default, the predicted one.

    Returns:
        The exact worst case.

    Raises:
        InputError: for a model of any other form.
    """
    if not (isinstance(model, MILModel) and model.n_outputs):
        raise InputError(f"{NO_CERTIFICATE_MESSAGE} Use a scan instead.")
    size = ScanSettings.parse({"size": size}).size
    fold = make_decision_fold(model, Cohort.of([bag]), label, task, output, threshold, positive)
    slide = encode_slide(fold, bag)
    if not can_certify(slide.fold.models[0], slide.fold.task):
        raise InputError(
            f"{NO_CERTIFICATE_MESSAGE} This one is {type(model).__name__}. Use a scan instead."
        )
    return certify_slide(slide, 0, size, label)


def make_decision_fold(
    model: Any,
    cohort: Cohort,
    label: int | str | None,
    task: str | Task | None,
    output: int | None,
    threshold: float | None,
    positive: str | None,
) -> Fold:
    """Return the fold of one model with its threshold resolved, and validate an index `label`."""
    stored_task = getattr(getattr(model, "card", None), "task", None)
    if task is None and label is not None and not stored_task:
        task = "classification"
    fold = make_fold(model, cohort, task, output)
    if len(fold.models) > 1:
        raise InputError("This takes one model. For several, use audit(..., scan={'size': 128}).")
    settings = AuditSettings.parse({"threshold": threshold, "positive": positive})
    fold = resolve_thresholds(fold, settings, Compute())
    class_count = len(fold.get_decision_task(0).decisions)
    if not isinstance(label, str) and label not in (None, *range(class_count)):
        raise InputError(f"must be a class index below {class_count}, not {label!r}.", "label")
    return fold


def encode_slide(fold: Fold, bag: Bag) -> EncodedSlide:
    """Encode `bag`, after checking that its features suit the fold's model."""
    check_bag(bag, fold.models[0], None)
    return EncodedSlide.from_bag(fold, bag)
