"""Data leakage checks of models against the slides that they are about to predict."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from bagshift.core.errors import InputError, format_count, format_names
from bagshift.core.parameters import Parameter
from bagshift.data.bag import Bag
from bagshift.data.cohort import Cohort, read_source
from bagshift.data.header_scan import iter_headers, scan_headers
from bagshift.data.provenance import Provenance, Role, compute_content_hash, list_ids
from bagshift.inference.folds import Fold

if TYPE_CHECKING:
    from bagshift.models.base import MILModel

type SlideHashes = tuple[str, str]
"""A slide's content hash and its fingerprint."""

ROLES_BY_SPLIT: dict[str, Role] = {"train": "training", "val": "validation"}


def exclude_training_rows(cohort: Cohort) -> Cohort:
    """Return `cohort` without the rows that its table marks `train`, unless those were asked for.

    Raises:
        InputError: if no other row is left, or if it is unclear which column holds the split.
    """
    if cohort.selected_split is not None or "train" not in set(cohort.split_marks()):
        return cohort
    splits = set(cohort.table.get("split", ()))
    if "train" in splits and (split := next((s for s in ("test", "val") if s in splits), None)):
        selected = cohort.select_split(split)
        note = (
            f"Only the {format_count(len(selected), f'{split} slide')} were audited, since the "
            f"table marks others for training. {Parameter('allow_seen', True)} audits all "
            f"{len(cohort):,}."
        )
        return replace(selected, notes=(*selected.notes, note))
    raise InputError(
        f"{describe_training_rows(cohort)} Choose the held-out slides with "
        f"{Parameter('split', 'test')} and {Parameter('split_column')}, or give "
        f"{Parameter('allow_seen', True)} if this model did not train on them."
    )


def describe_training_rows(cohort: Cohort) -> str:
    """Return a sentence that names the slides which the table marks `train`, or ""."""
    slide_ids = cohort.table["slide_id"][cohort.split_marks() == "train"]
    if slide_ids.empty:
        return ""
    return (
        f"The table marks {format_count(len(slide_ids), 'slide')} as training slides, in "
        f"{format_names(cohort.split_columns)}: {format_names(slide_ids, 3)}."
    )


def attach_development_provenance(fold: Fold) -> Fold:
    """Return `fold` with the hashes of the training and validation files that it might copy.

    A copy has the shape of its original, so only files with the shape of a slide of the fold are
    read. An unreadable one is no copy of a readable one.
    """
    sources = dict(fold.cohort.development_sources)
    if fold.validation is not None and fold.validation is not fold.cohort:
        slide_ids = list_ids(fold.validation)["slide_id"]
        sources = {key: ("val", fold.validation.slide_source(key)) for key in slide_ids} | sources
    if not sources:
        return fold
    shapes = fold.shapes if fold.cohort.bag == "slide" else scan_headers(fold.cohort.by_slide())
    audited_shapes = set(zip(shapes["n_patches"], shapes["n_features"], strict=True))
    headers, parts = iter_headers([source for _, source in sources.values()]), []
    for (split, source), header in zip(sources.values(), headers, strict=True):
        if (
            not isinstance(header, InputError)
            and (header.n_patches, header.n_features) in audited_shapes
        ):
            with suppress(InputError):
                parts.append(Provenance.from_bag(ROLES_BY_SPLIT[split], read_source(source)))
    updated = replace(fold, development=Provenance.union(parts))
    vars(updated)["shapes"] = fold.shapes  # `replace` would drop the cached header scan.
    return updated


def find_id_leakage(models: Sequence[MILModel], cohort: Cohort) -> Iterator[str]:
    """Yield a problem for each model that trained on slides or patients of `cohort`."""
    for model in models:
        for kind, ids in list_ids(cohort).items() if model.card.provenance.hashes else ():
            if matches := model.card.provenance.match_ids("training", kind, ids):
                yield (
                    f"{model.card.name} was trained on {len(matches)} of these "
                    f"{kind.removesuffix('_id')}s ({format_names(matches, 3)}). {_format_advice()}"
                )
                break


def count_leaked_ids(provenance: Provenance, cohort: Cohort) -> int:
    """Return how many slides, or else patients, of `cohort` trained or selected a model."""
    if not provenance.hashes:
        return 0
    return max(
        len(
            {
                name
                for role in ROLES_BY_SPLIT.values()
                for name in provenance.match_ids(role, kind, ids)
            }
        )
        for kind, ids in list_ids(cohort).items()
    )


def hash_slides(bag: Bag) -> list[SlideHashes]:
    """Return the hashes of each slide in `bag`."""
    return [(compute_content_hash(slide), slide.fingerprint) for slide in bag.slides]


def find_leaked_split(provenance: Provenance, slide_hashes: Sequence[SlideHashes]) -> str:
    """Return "train" or "val" if `provenance` holds the features of one of the slides, else ""."""
    for split, role in ROLES_BY_SPLIT.items() if provenance.hashes else ():
        if any(provenance.contains_features(role, *hashes) for hashes in slide_hashes):
            return split
    return ""


def check_feature_leakage(
    model: MILModel, bag_id: str, slide_hashes: Sequence[SlideHashes], allow_seen: bool
) -> bool:
    """Return whether `model` was trained or selected on these features, under any id.

    Raises:
        InputError: if it was trained on them, unless `allow_seen`.
    """
    split = find_leaked_split(model.card.provenance, slide_hashes)
    if split == "train" and not allow_seen:
        raise InputError(
            f"{model.card.name} was trained on the features of slide {bag_id!r}, under another "
            f"name. {_format_advice()}"
        )
    return bool(split)


def _format_advice() -> str:
    return (
        f"Audit held-out slides, for example with {Parameter('split', 'test')}. If the ids only "
        f"coincide, or you mean to, give {Parameter('allow_seen', True)}."
    )
