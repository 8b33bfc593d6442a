"""Known names of columns and splits.

Aliases are grouped in tiers of decreasing priority. The first tier that matches a table decides,
and two matches within that tier are an error that asks the user to choose.
"""

import re

type AliasTiers = tuple[tuple[str, ...], ...]

PATIENT_ALIASES: AliasTiers = (
    ("patient_id", "patient", "subject_id", "subject", "participant_id"),
    (
        *(
            f"{prefix} {suffix}"
            for prefix in ("patient", "pat", "pt", "subject", "subj", "participant", "donor")
            for suffix in ("id", "identifier", "no", "nr", "num", "number", "code", "barcode", "#")
        ),
        *("bcr_patient_barcode", "pid", "mrn", "usubjid", "participant", "donor", "patients"),
        *("person_id", "individual_id", "id_patient", "patienten_id", "patient_uid"),
    ),
    ("case_id", "case", "submitter_id", "case_submitter_id", "cases.submitter_id"),
    (
        *("case_no", "case_nr", "case_number", "case_barcode", "case_code", "case #"),
        *("bcr_patient_uuid", "patient_uuid", "patient_name"),
    ),
)
SLIDE_ALIASES: AliasTiers = (
    ("slide_id",),
    ("slide", "slide_name", "image_id", "image_name", "wsi", "wsi_id", "filename", "file"),
    ("id", "image", "sample_id", "sample"),
)
LABEL_ALIASES: AliasTiers = (
    ("label", "labels"),
    (
        *("target", "class", "category", "diagnosis", "subtype", "oncotree_code"),
        *("isup_grade", "isup", "grade", "cancer", "tumor", "tumour"),
    ),
)
SPLIT_ALIASES: AliasTiers = (("split",),)
SPLITS_BY_NAME = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
RESERVED_COLUMNS = (
    *("slide_id", "patient_id", "label", "survival_time", "survival_event", "split"),
    *("fingerprint", "n_patches", "n_features", "has_coords"),
)
"""The columns that BagShift adds to a cohort's table."""


def to_column_key(name: str) -> str:
    """Return `name` without case or separators, so that `Slide ID` equals `slide_id`."""
    return re.sub(r"[\s_\ufeff]+|(?<=\w)(-(?=\w)|\.(?=\w|\s|$))", "", name).casefold()


HEADER_KEYS = frozenset(
    to_column_key(name)
    for tier in (*SLIDE_ALIASES, *PATIENT_ALIASES, LABEL_ALIASES[0], ("train_label",))
    for name in tier
    if name not in ("case", "sample")  # These are values as often as they are headers.
)
"""The keys of the column names that identify a header row."""
