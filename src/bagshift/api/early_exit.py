"""`calibrate` and `predict`, which decide from a fraction of a slide."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from numbers import Real
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from bagshift.api.keywords import document_keywords, parse_settings
from bagshift.api.prediction_request import PredictionRequest, make_single_model_fold
from bagshift.config.audit import AuditSettings
from bagshift.config.early_exit import BatchSettings, PredictionSettings
from bagshift.core.device_names import parse_device_name
from bagshift.core.devices import resolve_device
from bagshift.core.errors import InputError, format_count
from bagshift.core.parameters import Parameter
from bagshift.data.bag import Bag
from bagshift.data.cohort import Cohort
from bagshift.early_exit.batch import predict_slides
from bagshift.early_exit.calibration import calibrate_fold
from bagshift.early_exit.coroutines import run_requests
from bagshift.early_exit.lazy_bag import LazyBag
from bagshift.early_exit.predictor import Answer
from bagshift.early_exit.priority_tables import PrioritySpec, resolve_priority
from bagshift.early_exit.rule import Rule
from bagshift.early_exit.scheduler import DEFAULT_BATCH_SIZE, BatchEncoder, encode_request
from bagshift.early_exit.sources import CohortSource, IterableSource, SlideSource
from bagshift.parallel import Compute
from bagshift.selection.parser import SelectorSpec, selector
from bagshift.slides.extraction import require_slides_extra
from bagshift.slides.settings import ExtractSettings
from bagshift.tasks.base import Task

logger = logging.getLogger("bagshift")

DRAWS_FOR_COSTLY_MODELS = 4
"""An order's rounds add up to three passes over a slide, so ten would cost two audits."""


@document_keywords
def calibrate(
    model: Any,
    cohort: Cohort,
    risk: float,
    *,
    priority: PrioritySpec | None = None,
    select: SelectorSpec | None = None,
    validation: Cohort | None = None,
    task: str | Task | None = None,
    output: int | None = None,
    ensemble: bool = False,
    threshold: float | str | None = None,
    positive: str | None = None,
    draws: int | None = None,
    seed: int = 0,
    cap: int | None = None,
    allow_seen: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    device: str = "auto",
) -> Rule:
    """Calibrate a stopping rule for early-exit inference. It needs patients, and no labels.

    For each whole-slide decision, a new patient like those of the cohort gets another answer with
    a chance of at most `risk`. Print the rule to see what it saves and what it assumed.

    Args:
        model: a loaded model or any callable, as for `audit`. A list needs `ensemble`.
        cohort: slides that the model did not train on, with all their features.
        risk: that chance, such as 0.02.
        priority: a cheap score for each patch, to read the highest first. Either a function that
            maps a slide's `id` and `coords`, as attributes of its argument, to (N,) scores, or a
            directory with a table `<slide id>.csv` of x, y and score for each slide. It must not
            have been fitted on these patients.
        select: a view that cannot grow, such as "core(1.5)". The rule then answers from that view,
            or says that it is too little tissue.
        validation: labelled slides to choose a `threshold` on. By default, the cohort itself.
        draws: the orders, or views, that are tried on each slide. By default 10, or 4 for a model
            that needs a forward pass for each view. More make the limits steadier.
        seed: of those draws.

    Returns:
        The rule, for `predict` and for the selector `adaptive(...)`.

    Raises:
        InputError: if the patients are unknown, the model trained on these slides, the features
            are not of one kind, or the labels show that `classes` is in the wrong order.
    """
    settings = parse_settings(
        AuditSettings,
        threshold=threshold,
        positive=positive,
        draws=draws,
        seed=seed,
        cap=cap,
        allow_seen=allow_seen,
    )
    if not isinstance(risk, Real) or not 0 < risk < 0.5:
        raise InputError(
            f"must be above 0 and below 0.5, not {risk!r}. 2% is 0.02.", parameter="risk"
        )
    compute = Compute(1 if workers is None else workers, scheduler, device)
    try:
        fold = make_single_model_fold(model, cohort, task, output, ensemble)
    except InputError:
        # Labels that cannot be matched to the outputs only leave the decisions without names.
        if not isinstance(cohort, Cohort) or cohort.classes or {threshold, positive} != {None}:
            raise
        unlabelled = replace(cohort, table=cohort.table.drop(columns="label", errors="ignore"))
        fold = make_single_model_fold(model, unlabelled, task, output, ensemble)
        if len(cohort.label_values()) > len(fold.task.decisions):
            raise
    fold = replace(fold, validation=fold.cohort if validation is None else validation)
    if draws is None and select is None and not fold.models[0].has_cheap_pooling:
        settings = settings.with_changes({"draws": DRAWS_FOR_COSTLY_MODELS})
    view = None if select is None else selector(select)
    return calibrate_fold(
        fold, float(risk), settings, compute, view, output, resolve_priority(priority)
    )


@document_keywords
def predict(
    model: Any,
    bag: Bag | LazyBag,
    rule: Rule | str | Path | None = None,
    *,
    priority: PrioritySpec | None = None,
    verify_fraction: float = 0.0,
    draw: int = 0,
    seed: int = 0,
    selected: bool = False,
    task: str | Task | None = None,
    output: int | None = None,
    ensemble: bool = False,
    threshold: float | None = None,
    positive: str | None = None,
    device: str = "auto",
) -> Answer:
    """Predict the decision on one slide, from as few patches as the rule allows.

    A rule remembers its task, output, ensemble and threshold. Any that you give must agree with it.

    Args:
        model: the one that the rule was calibrated for.
        bag: one slide. Of a `LazyBag`, only the patches that are read are encoded.
        rule: from `calibrate`, or anything that `load_rule` takes. Without one, all is read.
        priority: the one that the rule was calibrated with, if any.
        draw: which of the slide's orders to read in.
        seed: of those orders. An audit with this seed reads the same patches in the same draw.
        selected: the bag is already the fixed view that the rule is for, such as a biopsy's region.
        threshold: where the model decides: a probability, a value or a risk.

    Returns:
        The decision, and the rows that were read.

    Raises:
        InputError: if the model, the task or the bag is not what the rule was calibrated for.
    """
    if not isinstance(bag, Bag | LazyBag):
        raise InputError(
            f"Give one slide's Bag or LazyBag, not a {type(bag).__name__}. For a "
            "cohort or for slide files, use bagshift.predict_all."
        )
    settings = parse_settings(
        PredictionSettings, draw=draw, selected=selected, verify_fraction=verify_fraction
    )
    rule, decision = _resolve_rule(rule), (task, output, ensemble, threshold, positive)
    request = PredictionRequest(model, rule, resolve_priority(priority), settings, *decision, seed)
    if rule is None and isinstance(bag, LazyBag):
        bag = run_requests(bag.request_whole_bag(), encode_request)
    example = bag.get_layout(rule.n_features) if rule and isinstance(bag, LazyBag) else bag
    assert isinstance(example, Bag)
    return request.make_predictor(example).to_device(parse_device_name(device)).predict_bag(bag)


@document_keywords
def predict_all(
    model: Any,
    slides: Cohort | Iterable[LazyBag | Bag] | str | Path,
    out: str | Path,
    rule: Rule | str | Path | None = None,
    *,
    priority: PrioritySpec | None = None,
    verify_fraction: float = 0.0,
    encode_batch: Callable[[Any], Any] | None = None,
    batch_size: int | None = None,
    encoder: str | Path | None = None,
    coords: str | Path | None = None,
    extraction: Mapping[str, Any] | None = None,
    classes: Sequence[str] | None = None,
    draw: int = 0,
    seed: int = 0,
    selected: bool = False,
    task: str | Task | None = None,
    output: int | None = None,
    ensemble: bool = False,
    threshold: float | None = None,
    positive: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    device: str = "auto",
) -> pd.DataFrame:
    """Run `predict` on many slides, whose patches share encoder batches.

    Args:
        model: as for `predict`.
        slides: a cohort, an iterable of `LazyBag`s or `Bag`s, or a slide file or a directory of
            them. A generator's bags are created as needed, and up to 128 are in use at once.
        out: the directory for the tables and the maps. A later run resumes there, or adds slides.
        rule: as for `predict`.
        priority: as for `predict`.
        encode_batch: for `LazyBag`s with `read_patches`, maps their joined images to (images, D)
            features. It gets an array, a tensor or a list, whichever they return.
        batch_size: the patches in one call of the encoder. By default 128, or 8 for slide files on
            a CPU.
        encoder: for slide files, hf-hub:OWNER/NAME or a model's directory.
        coords: for slide files, TRIDENT's or CLAM's directory of patch coordinates. A rule that was
            calibrated on that tool's features needs it.
        extraction: settings for reading them, such as {"mpp": 0.25}. By default, the rule's.
        classes: the names of the model's outputs, if neither it nor the rule has any.
        draw: as for `predict`.
        seed: as for `predict`.
        selected: as for `predict`.
        threshold: as for `predict`.

    Returns:
        These slides' rows of `out/answers.csv`. A slide that failed has its cause as `problem`.

    Raises:
        InputError: as `predict` does, or if `out` holds another result.
    """
    settings = parse_settings(
        PredictionSettings, draw=draw, selected=selected, verify_fraction=verify_fraction
    )
    rule, decision = _resolve_rule(rule), (task, output, ensemble, threshold, positive)
    request = PredictionRequest(model, rule, resolve_priority(priority), settings, *decision, seed)
    batch_size = parse_settings(BatchSettings, batch_size=batch_size).batch_size
    compute = Compute(1 if workers is None else workers, scheduler, device)
    if compute.scheduler is None:
        resolve_device(compute.device)
    if encode_batch is not None and isinstance(slides, Cohort | str | PathLike):
        raise InputError("`encode_batch` is for LazyBags that have `read_patches`. Leave it out.")
    with ExitStack() as stack:
        source: SlideSource
        if isinstance(slides, str | PathLike):
            changes = {"coords": coords, "batch_size": batch_size}
            changes = dict(extraction or {}) | {k: v for k, v in changes.items() if v is not None}
            source = _open_slide_files(Path(slides), rule, encoder, changes, stack)
        elif encoder or coords or extraction:
            raise InputError(
                "is for slide files, and these slides have features or their own encoder.",
                parameter="coords" if coords else "encoder",
            )
        elif isinstance(slides, Cohort):
            source, classes = CohortSource(slides), classes or slides.classes
        else:
            bags = slides if isinstance(slides, Iterable) else [slides]
            batch_encoder = BatchEncoder(encode_batch, batch_size or DEFAULT_BATCH_SIZE)
            bags = list(bags) if compute.is_distributed else bags
            source = IterableSource.from_bags(bags, batch_encoder, rule)
        example = source.load_example(rule)
        request.check_priority([*example.part_ids, *source.ids])
        table = predict_slides(source, request.make_predictor(example, classes), Path(out), compute)
    if failure_count := int((table["problem"] != "").sum()):
        logger.warning(
            "Warning: %s got no answer. See the column `problem`.",
            format_count(failure_count, "slide"),
        )
    if "out_of_range" in table and (outlier_count := int((table["out_of_range"] != "").sum())):
        logger.warning(
            (
                "Warning: %s far outside the calibration's range got no early answer. See the "
                "column `out_of_range`."
            ),
            format_count(outlier_count, "slide"),
        )
    return table


def load_rule(folder: str | Path) -> Rule:
    """Load a stopping rule.

    Args:
        folder: the directory that it was saved in, by this release or an earlier one. Or the
            registered model that it was audited with, as `models:/name@alias`.

    Raises:
        InputError: if there is no rule, or one from a later release.
    """
    if not str(folder).startswith("models:/"):
        return Rule.load(folder)
    from bagshift.tracking.registry import download_rule

    with TemporaryDirectory() as temporary:
        return Rule.load(download_rule(str(folder), Path(temporary)))


def _resolve_rule(rule: Rule | str | Path | None) -> Rule | None:
    return rule if rule is None or isinstance(rule, Rule) else load_rule(rule)


def _open_slide_files(
    path: Path,
    rule: Rule | None,
    encoder: str | Path | None,
    changes: Mapping[str, Any],
    stack: ExitStack,
) -> SlideSource:
    """Return the slides at `path`, to be read with the rule's settings and `changes`."""
    if encoder is None:
        raise InputError(
            f"Slide files need {Parameter('encoder')}, the one that the model's features came from."
        )
    values: dict[str, Any] = {"encoder": str(encoder)}
    if rule and rule.extraction and "recipe" in rule.extraction:
        values = ExtractSettings.from_record(rule.extraction, str(encoder)).model_dump()
    settings = ExtractSettings.parse(values | dict(changes))
    require_slides_extra()
    from bagshift.early_exit.slide_files import SlideFileSource
    from bagshift.slides.tiled import release_shared_extractor

    stack.callback(release_shared_extractor)
    return SlideFileSource.from_path(path, settings, rule)
