"""Patient ids, from a table column or from the barcode in a slide id."""

import re
import unicodedata
from collections.abc import Iterable

import pandas as pd

from bagshift.core.errors import Diagnostics, format_count, format_names
from bagshift.core.parameters import Parameter
from bagshift.data.tables.column_aliases import PATIENT_ALIASES, RESERVED_COLUMNS, to_column_key
from bagshift.data.tables.labels import is_blank

PATIENT_BARCODE = re.compile(
    r"(?<![A-Z0-9])(TCGA[-_.][A-Z0-9]{2}[-_.][A-Z0-9]{4}|C3[LN][-_.]\d{5}|\d\d(?:BR|CO|OV)\d{3}"
    r"|(?P<camelyon>patient_\d{3})(?=_node_\d))(?![A-Z0-9])",
    re.IGNORECASE,
)
"""The patient's part of a TCGA or CPTAC barcode, or of a CAMELYON17 slide id."""
PATIENT_COLUMN_HINT = re.compile(
    r"pat|subj|case|donor|partic|person|indiv|mrn|barcode|access|id$|no$|nr$", re.IGNORECASE
)
NON_INTEGER = re.compile(r"-?\d*[.,]\d*[1-9]\d*")
MAX_CANDIDATE_COLUMNS = 10


def normalize_barcode(barcode: str) -> str:
    """Return `barcode` in upper case, with hyphens as separators."""
    return re.sub("[_.]", "-", barcode).upper()


def parse_barcode_patient(text: str) -> str:
    """Return the patient id in a barcode, or "" if `text` contains no barcode."""
    match = PATIENT_BARCODE.search(text)
    return (match["camelyon"] or normalize_barcode(match[1])) if match else ""


def normalize_patient_id(cell: str) -> str:
    """Return the patient's part of a barcode, or any other id unchanged."""
    return parse_barcode_patient(cell) or cell


def is_patient_column(column: str) -> bool:
    """Return whether `column` is one of `PATIENT_ALIASES`."""
    key = to_column_key(column)
    return any(key == to_column_key(alias) for tier in PATIENT_ALIASES for alias in tier)


def to_patient_key(patient_id: str) -> str:
    """Return a key that ignores case, separators, Unicode form and leading zeros."""
    text = unicodedata.normalize("NFKC", patient_id).casefold().removesuffix(".0")
    text = "".join(character for character in text if unicodedata.category(character) != "Cf")
    # A separator between digits is significant: 1-23 is not 12-3.
    tokens = re.findall(r"\d+|[^\d\s_\-\u2010-\u2015\u2212]+", text)
    return " ".join((token.lstrip("0") or "0") if token.isdigit() else token for token in tokens)


def resolve_patients(
    slide_ids: pd.Series, cells: pd.Series | None, table_name: str, diagnostics: Diagnostics
) -> pd.Series:
    """Return each slide's patient id, or "" if neither `cells` nor a barcode gives one.

    Args:
        slide_ids: the slide ids.
        cells: the table's patient column, aligned with `slide_ids`, or None.
        table_name: the table's name in messages.
        diagnostics: receives a problem for each barcode that `cells` assigns to several patients.
    """
    barcodes = slide_ids.map(parse_barcode_patient).astype(str)
    if cells is None:
        if barcodes.ne("").any():
            diagnostics.notes.append("Patients were read from the slides' barcodes.")
        return barcodes
    patients = cells.map(normalize_patient_id).astype(str).mask(is_blank(cells), "")
    pairs = pd.DataFrame({"barcode": barcodes, "patient": patients})
    pairs = pairs[pairs.ne("").all(axis=1)].drop_duplicates()
    diagnostics.problems += [
        f"{table_name}: the barcode {barcode!r} identifies one patient, but its slides are "
        f"assigned to {format_names(group['patient'])}. Correct the table, or set "
        f"{Parameter('patient_column')} to the column of slide ids to use the barcodes."
        for barcode, group in pairs[pairs.duplicated("barcode", keep=False)].groupby("barcode")
    ]
    patients_by_barcode = dict(zip(pairs["barcode"], pairs["patient"], strict=True))
    fallback = barcodes.map(lambda barcode: patients_by_barcode.get(barcode, barcode))
    return patients.where(patients != "", fallback)


def find_spelling_conflicts(patient_ids: Iterable[str], table_name: str) -> list[str]:
    """Return an error message for each group of different ids that share a `to_patient_key`."""
    spellings_by_key: dict[str, list[str]] = {}
    for patient_id in dict.fromkeys(patient_ids):
        spellings_by_key.setdefault(to_patient_key(patient_id), []).append(patient_id)
    return [
        f"{table_name}: the patients {_format_spellings(spellings)} may be one person. Use one "
        "id for each patient, and clearly different ids for different patients."
        for spellings in spellings_by_key.values()
        if len(spellings) > 1
    ]


def _format_spellings(spellings: list[str]) -> str:
    """List `spellings`, with Unicode escapes if some of them render identically."""
    if len({unicodedata.normalize("NFC", spelling) for spelling in spellings}) == len(spellings):
        return format_names(spellings)
    return f"{format_names(spellings)} (in Unicode, {', '.join(map(ascii, spellings[:5]))})"


def find_patient_candidates(table: pd.DataFrame) -> tuple[str, ...]:
    """Return the columns that could hold patient ids, ranked by name and then by cardinality."""
    ranks = {}
    for column, cells in table.drop(columns=list(RESERVED_COLUMNS), errors="ignore").items():
        values = list(map(str, cells.unique().tolist()))
        has_hint = bool(PATIENT_COLUMN_HINT.search(str(column)))
        if has_hint or (len(values) > 2 and not any(map(NON_INTEGER.fullmatch, values))):
            ranks[str(column)] = (not has_hint, -len(values))
    return tuple(sorted(ranks, key=ranks.__getitem__)[:MAX_CANDIDATE_COLUMNS])


def format_unknown_patients_note(
    slide_ids: list[str], slide_count: int, candidates: tuple[str, ...]
) -> str:
    """Return the note for `slide_ids`, those of `slide_count` slides that have no patient id."""
    summary = (
        "No patient column was found, so each slide counts as its own patient"
        if len(slide_ids) == slide_count
        else f"{format_count(len(slide_ids), 'slide')} with no patient counted as a patient each "
        f"({format_names(slide_ids)})"
    )
    hint = f" It might be {format_names(candidates)}." if candidates else ""
    return (
        f"{summary}. Intervals are too narrow if slides share patients, so no gate can pass. Name "
        f"the patients' column with {Parameter('patient_column')}.{hint} If each slide is from "
        "a different patient, name the column of slide ids."
    )
