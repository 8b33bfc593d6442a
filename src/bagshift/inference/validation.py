"""Validation of an audit's inputs from tables and file headers, before any features are read."""

from collections.abc import Sequence

from bagshift.config.audit import AuditSettings
from bagshift.core.errors import Diagnostics, InputError, format_names, raise_problems
from bagshift.core.parameters import Parameter
from bagshift.data.provenance import list_ids
from bagshift.inference.folds import Fold
from bagshift.inference.leakage import find_id_leakage
from bagshift.selection.base import Selector

MAX_VIEWS = 100_000
"""Of one slide, over all selectors and draws. The paper's five policies take 41."""


def check_slides(
    folds: Sequence[Fold],
    selectors: Sequence[Selector],
    settings: AuditSettings,
    all_or_none: bool = False,
) -> bool:
    """Raise every problem found, and return whether the slides have coordinates.

    Args:
        folds: they need hold no models.
        selectors: those that will be drawn.
        settings: the audit's.
        all_or_none: refuse a cohort in which only some slides have coordinates.
    """
    view_count = settings.draws * sum(selector.cost for selector in selectors)
    if view_count > MAX_VIEWS:
        raise InputError(
            f"These selectors and draws make {view_count:,} views of each slide, and the limit is "
            f"{MAX_VIEWS:,}. Use fewer repeats, or lower {Parameter('draws')}."
        )
    diagnostics, has_coords = Diagnostics(), False
    for fold in folds:
        shapes = fold.shapes
        diagnostics.problems += [
            f"{model.card.name} takes {model.n_features} features a patch, but the slides have "
            f"{fold.feature_dim}. Use features from the encoder that it was trained with."
            for model in fold.models
            if model.n_features not in (None, fold.feature_dim)
        ]
        consumers = [str(selector) for selector in selectors if selector.needs_coords]
        consumers += [model.card.name for model in fold.models if model.needs_coords]
        consumers += ["the scan"] if settings.scan else []
        without_coords = shapes["slide_id"][~shapes["has_coords"]]
        has_coords |= len(without_coords) < len(shapes)
        if len(without_coords) and (consumers or (has_coords and all_or_none)):
            diagnostics.problems.append(
                f"{consumers[0] if consumers else 'window()'} needs coordinates, and there are "
                f"none for {format_names(without_coords)}. Use feature files that hold `coords` "
                "(CLAM's h5_files, not its pt_files), or select only with keep() and budget()."
            )
        if not settings.allow_seen:
            diagnostics.problems += find_id_leakage(fold.models, fold.cohort)
        for selector in (selector for selector in selectors if selector.files()):
            for slide_id in list_ids(fold.cohort)["slide_id"]:
                with diagnostics.collect_errors():
                    selector.check(slide_id)
    raise_problems(list(dict.fromkeys(diagnostics.problems)))
    return has_coords


def resolve_cap(folds: Sequence[Fold], settings: AuditSettings) -> AuditSettings:
    """Return `settings` with the cap that the checkpoints record, unless it has its own.

    Raises:
        InputError: if the checkpoints record different caps.
    """
    caps = {model.card.training.get("cap") for fold in folds for model in fold.models}
    if settings.cap is not None or caps <= {None}:
        return settings
    if len(caps) > 1:
        raise InputError(
            (
                "the checkpoints were trained with different caps "
                f"({format_names(sorted(map(str, caps)))}). Give the one to audit them with."
            ),
            parameter="cap",
        )
    return settings.with_changes({"cap": caps.pop()})
