"""Stratified training, calibration, validation and test sets that never share a patient."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np
import pandas as pd
import scipy

from bagshift.config.study import SplitSection
from bagshift.core.errors import InputError, format_names
from bagshift.core.hashing import hash_json
from bagshift.data.cohort import Cohort
from bagshift.data.csv_files import read_csv
from bagshift.study import layout

COLUMNS = ["part", "slide_id", "role"]
ROLES = ("train", "val", "test")


def split_cohort(
    cohort: Cohort,
    settings: SplitSection,
    duplicate_keys: Sequence[pd.Series],
    calibrates: bool = False,
) -> pd.DataFrame:
    """Return rows of `part`, `slide_id` and `role`. A part is one fold of one group.

    Args:
        cohort: the slides.
        settings: the `split` section.
        duplicate_keys: each has one value a slide. Slides with equal values get the same role, as
            do the slides of one patient.
        calibrates: give some training patients the role "calibration".

    Raises:
        InputError: if the patients are unknown, the table's split leaks, or a set is empty.
    """
    check_patients_known(cohort, settings, calibrates)
    table = cohort.table
    is_given = settings.given and "split" in table
    if is_given and settings.folds:
        raise InputError(
            "The labels give a split, and split.folds asks for cross-validation. "
            "Set split.given to false, or split.folds to null."
        )
    strata = [*map(cohort.column, settings.stratify), *_get_outcome_strata(cohort)]
    slides = pd.DataFrame(
        {
            "slide_id": table["slide_id"],
            "unit": reduce(_merge_units, duplicate_keys, table["patient_id"]),
            "stratum": table.groupby(strata).ngroup() if strata else 0,
            "role": table["split"] if is_given else "train",
            "group": cohort.column(settings.per) if settings.per else "",
        }
    )
    slides = slides[slides["role"] != ""]
    if len(leaking := slides[slides.groupby("unit")["role"].transform("nunique") > 1]):
        raise InputError(
            f"The given split separates slides that share a patient, features or a report: "
            f"{format_names(leaking.sort_values('unit')['slide_id'])}. Move them into one set."
        )
    parts, required_roles = [], (*ROLES, "calibration") if calibrates else ROLES
    for group, members in slides.groupby("group"):
        for fold_name, roles in _assign_roles(members, settings, calibrates).items():
            name = " ".join(filter(None, [str(group), fold_name]))
            if empty_roles := [role for role in required_roles if role not in set(roles)]:
                raise InputError(
                    f"{members['unit'].nunique()} patients leave no {empty_roles[0]} set"
                    f"{name and f' for {name}'}. Add patients, or change the split's parameters."
                )
            parts.append(members.assign(part=name, role=roles))
    return pd.concat(parts, ignore_index=True)[COLUMNS]


def check_patients_known(cohort: Cohort, settings: SplitSection, calibrates: bool) -> None:
    """Raise an `InputError` if a set must be drawn and some slide's patient is unknown."""
    table = cohort.table
    if settings.given and not (settings.folds or calibrates) and "split" in table:
        groups = np.array(cohort.column(settings.per) if settings.per else [""] * len(table))
        if all(set(ROLES) <= set(roles) for _, roles in table["split"].groupby(groups)):
            return
    if not cohort.patients_known:
        slide_ids = sorted(cohort.unknown_patients.intersection(cohort.ids))
        candidates = cohort.patient_candidates
        hint = f", which may be {format_names(candidates)}" if candidates else ""
        raise InputError(
            f"A study splits by patient, and the patients of {format_names(slide_ids, 3)} are "
            "unknown. Set data.patient_column in params.yaml to the column that names every "
            f"patient{hint}. If each slide is from a different patient, name the column of slide "
            f"ids, {cohort.origins.get('slide_id', 'slide_id')!r}."
        )


def read_split() -> pd.DataFrame:
    return read_csv(layout.SPLIT, dict.fromkeys(COLUMNS, "text"))


def select_role(cohort: Cohort, split: pd.DataFrame, role: str) -> Cohort:
    """Return the slides of `cohort` that have `role` in `split`."""
    return cohort.subset(split["slide_id"][split["role"] == role])


def _get_outcome_strata(cohort: Cohort) -> list[pd.Series]:
    """Return each slide's class, event indicator or quartile, if the cohort has labels."""
    table = cohort.table
    if "survival_event" in table:
        return [table["survival_event"]]
    if "label" not in table:
        return []
    return [table["label"] if cohort.label_values() else np.ceil(4 * table["label"].rank(pct=True))]


def _assign_roles(
    slides: pd.DataFrame, settings: SplitSection, calibrates: bool
) -> dict[str, pd.Series]:
    """Return each slide's role, by fold name. Without cross-validation the name is ""."""
    if fold_count := settings.folds:
        folds = _allocate_units(slides, lambda index: index % fold_count, settings.seed, "fold")
        return {
            f"fold {k + 1}": ((folds - k) % fold_count).map({0: "test", 1: "val"}).fillna("train")
            for k in range(fold_count)
        }
    roles, fractions = slides["role"].copy(), {"test": settings.test, "val": settings.validation}
    if calibrates:
        fractions["calibration"] = settings.calibration
    for role, fraction in fractions.items():
        if role not in set(roles):
            sample = partial(_sample_systematically, fraction)
            is_drawn = _allocate_units(slides[roles == "train"], sample, settings.seed, role)
            roles[is_drawn.index[is_drawn.astype(bool)]] = role
    return {"": roles}


def _allocate_units(
    slides: pd.DataFrame, allocate: Callable[[pd.Series], pd.Series], seed: int, salt: str
) -> pd.Series:
    """Return a value for each slide, which is equal within a unit.

    `allocate` maps the indices of the units, sorted by stratum and hash, to values. These are then
    sorted within each stratum, so that a new unit moves only the units at a boundary.
    """
    units = slides.groupby("unit")[["stratum"]].max()
    units["hash"] = [hash_json([seed, salt, unit]) for unit in units.index]
    units = units.sort_values(["stratum", "hash"])
    units["value"] = allocate(pd.Series(np.arange(len(units)), units.index))
    values = units.sort_values(["stratum", "value"], ascending=[True, False])["value"]
    return slides["unit"].map(values.set_axis(units.index))


def _sample_systematically(fraction: float, index: pd.Series) -> pd.Series:
    """Mark evenly spaced indices, so that each stratum's count is within one of `fraction`."""
    return np.floor((index + 1) * fraction + 0.5) > np.floor(index * fraction + 0.5)


def _merge_units(units: pd.Series, duplicate_key: pd.Series) -> pd.Series:
    """Merge the units that `duplicate_key` connects, and name each after its smallest member."""
    unit_nodes, key_nodes = pd.factorize(units)[0], pd.factorize(duplicate_key)[0] + len(units)
    graph = scipy.sparse.coo_array(
        (np.ones(len(units)), (unit_nodes, key_nodes)), shape=(2 * len(units),) * 2
    )
    components = scipy.sparse.csgraph.connected_components(graph, directed=False)[1][unit_nodes]
    return units.groupby(components).transform("min")
