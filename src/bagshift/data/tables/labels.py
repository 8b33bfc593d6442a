"""Class labels: missing values, normalization, and the mapping to a model's outputs."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal

import pandas as pd

from bagshift.core.errors import InputError, format_names
from bagshift.core.parameters import Parameter
from bagshift.data.limits import MAX_CLASSES

NUMERIC_LABEL = re.compile(r"\+?[0-9]{1,18}(\.[0-9]*|,[0-9]{1,2})?(e[-+]?[0-9]{1,2})?", re.I)
MISSING_VALUES = frozenset(
    {"", "na", "n/a", "n.a.", "nan", "<na>", "nat", "null", "?", ".", "-", "--", "'--", "–", "—"}
    | {"#n/a", "#na", "#value!", "#div/0!", "#ref!", "#null!", "#num!", "#name?"}
    | {"not available", "not applicable", "not reported", "not evaluated", "unknown", "missing"}
    | {"[not available]", "[not applicable]", "[not evaluated]", "[not reported]", "[unknown]"}
    | {"[discrepancy]", "[pending]", "[completed]", "not allowed to collect"}
)
"""Case-folded markers of a missing value. "None" is absent because it is a CAMELYON16 stage."""
BOOLEAN_VALUES = {
    **dict.fromkeys(("1", "true", "yes", "t", "y"), True),
    **dict.fromkeys(("0", "false", "no", "f", "n"), False),
}


def normalize_label(label: object) -> str:
    """Return `label` as NFKC text with single spaces, and with `1.0` written as `1`."""
    text = " ".join(unicodedata.normalize("NFKC", str(label)).split())
    if NUMERIC_LABEL.fullmatch(text) and (number := Decimal(text.replace(",", "."))) == int(number):
        return str(int(number))
    return text


def to_label_key(label: object) -> str:
    """Return the case-insensitive key by which labels are compared."""
    return normalize_label(label).casefold()


def is_blank(cells: pd.Series, classes: Iterable[str] | None = None) -> pd.Series:
    """Return a mask of the missing values in `cells`. A name in `classes` is never missing."""
    missing_values = MISSING_VALUES - set(map(to_label_key, classes or ()))
    return cells.str.casefold().str.replace("[_\xa0]", " ", regex=True).isin(missing_values)


def is_index(label: str) -> bool:
    """Return whether `label` is a non-negative integer."""
    return label.isascii() and label.isdigit()


def unify_label_case(labels: Iterable[str], classes: Sequence[str] | None) -> dict[str, str]:
    """Map each label to its spelling in `classes`, or else to its most frequent spelling."""
    counts = Counter(labels)
    spellings = {to_label_key(name): name for name in classes or ()}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        spellings.setdefault(to_label_key(label), normalize_label(label))
    return {label: spellings[to_label_key(label)] for label in counts}


def sort_labels(labels: Iterable[str]) -> list[str]:
    """Sort integer labels by value, followed by the others alphabetically."""
    return sorted(labels, key=lambda label: (0, int(label)) if is_index(label) else (1, label))


def parse_class_names(classes: str | Iterable[object] | None) -> tuple[str, ...] | None:
    """Return the normalized names in `classes`, which is an iterable or one CSV row.

    Raises:
        InputError: if there are fewer than two names, or a name is empty or repeated.
    """
    if classes is None:
        return None
    if isinstance(classes, str):
        classes = next(csv.reader([" ".join(classes.split())], skipinitialspace=True))
    names = tuple(map(normalize_label, classes))
    if len(names) < 2 or "" in names or len(set(map(to_label_key, names))) < len(names):
        raise InputError(
            f"needs two or more different names, not {format_names(names, 20)}.", "classes"
        )
    return names


def map_labels_to_indices(labels: Iterable[str], classes: Sequence[str]) -> dict[str, int]:
    """Return the class index of each label that has one.

    Labels match by name. If all labels are integers and no class name is, they are the indices.
    """
    keys = {label: to_label_key(label) for label in set(labels)}
    indices = {to_label_key(name): index for index, name in enumerate(classes)}
    if all(map(is_index, keys)) and not any(map(is_index, indices)):
        indices = {str(index): index for index in range(len(classes))}
    return {label: indices[key] for label, key in keys.items() if key in indices}


def find_unknown_labels(
    slide_ids: Sequence[str], labels: Sequence[str], classes: Sequence[str]
) -> list[str]:
    """Return an error message for each distinct label that is not in `classes`."""
    indices = map_labels_to_indices(labels, classes)
    slides_by_label: dict[str, list[str]] = {}
    for slide_id, label in zip(slide_ids, labels, strict=True):
        if label not in indices:
            slides_by_label.setdefault(label, []).append(slide_id)
    hint = ""
    if len(slides_by_label) > 2 and all(map(NUMERIC_LABEL.fullmatch, slides_by_label)):
        hint = f" If the labels are measurements, give {Parameter('task', 'regression')}."
    return [
        f"The label {label!r}, of {format_names(slides_by_label[label], 3)}, is not one of the "
        f"{len(classes)} classes {format_names(classes, 20)}. Correct it, or check "
        f"{Parameter('label_column')} and {Parameter('classes')}.{hint}"
        for label in sort_labels(slides_by_label)
    ]


def resolve_classes(
    labels: Sequence[str],
    user_classes: tuple[str, ...] | None,
    model_classes: Sequence[str] | None,
    n_classes: int | None,
) -> tuple[str, ...]:
    """Return the class names in the order of the model's outputs.

    Args:
        labels: the cohort's distinct labels.
        user_classes: the value of the `classes` parameter.
        model_classes: the names that the checkpoint records.
        n_classes: the number of classes that the model predicts, if known.

    Raises:
        InputError: if the arguments disagree, or if the labels are text and have no given order.
    """
    if classes := tuple(model_classes or user_classes or ()):
        keys = list(map(to_label_key, classes))
        if user_classes and keys != list(map(to_label_key, user_classes)):
            raise InputError(
                f"{Parameter('classes')} gives {format_names(user_classes, 20)}, but the model "
                f"was trained with {format_names(classes, 20)}, in that order. Omit "
                f"{Parameter('classes')}, or correct it."
            )
        if n_classes not in (None, len(classes)):
            raise InputError(
                f"There are {len(classes)} classes ({format_names(classes, 20)}), but the model "
                f"predicts {n_classes}. Give {Parameter('classes')} one name for each, in the "
                "order of its outputs."
            )
        return classes
    if not all(map(is_index, labels)):
        raise InputError(
            f"The labels are {format_names(labels, 20)}, and their output indices are unknown. "
            f"Give {Parameter('classes')}, with the names in the order of the model's outputs."
        )
    if n_classes is None:
        if not labels:
            raise InputError(
                f"There are no labels to count the classes from. Give {Parameter('classes')}."
            )
        n_classes = max(2, max(map(int, labels)) + 1)
    if n_classes > MAX_CLASSES:
        raise InputError(
            f"The labels imply {n_classes:,} classes, and the limit is {MAX_CLASSES:,}. Integer "
            f"labels are class indices: check {Parameter('label_column')}, name the classes with "
            f"{Parameter('classes')}, or give {Parameter('task', 'regression')}."
        )
    return tuple(map(str, range(n_classes)))
