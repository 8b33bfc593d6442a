"""The stage `split`: assign patients to sets, run the last checks, and save the columns in use."""

import logging

import pandas as pd

from bagshift.core.errors import InputError
from bagshift.core.output_directory import OutputDirectory
from bagshift.data.csv_files import write_csv
from bagshift.data.text_embeddings import ReportEmbeddings
from bagshift.study import checks, inputs, layout, stores
from bagshift.study.cohorts import Cohorts, load_source_cohorts, open_cohort, save_extra_columns
from bagshift.study.params import Params
from bagshift.study.splitting import split_cohort

logger = logging.getLogger("bagshift")


def run(params: Params) -> None:
    cohorts = _open_cohorts(params)
    main = cohorts[None]
    # `ingest` had no fingerprints for this check, and does not rerun when `evaluate` changes.
    checks.check_cohorts(params, cohorts)
    # A slide stored under two names, or a report written twice, must not cross the split.
    duplicate_keys = [main.table["fingerprint"]]
    if params.data.reports:
        reports = ReportEmbeddings.load(layout.REPORTS).subset(main.ids)
        duplicate_keys.append(pd.Series(reports.hashes))
    split = split_cohort(main, params.split, duplicate_keys, params.calibrates)
    used_cohorts = cohorts | {None: main.subset(split["slide_id"].drop_duplicates())}
    checks.check_feature_specs(stores.read_feature_specs(used_cohorts))
    for warning in (
        *checks.find_gate_shortfalls(params, main, split, params.evaluate.max_drop),
        *checks.find_calibration_shortfalls(params, main, split),
    ):
        logger.warning("Warning: %s", warning)
    with OutputDirectory(layout.COLUMNS, "study").stage() as staging:
        for name, cohort in cohorts.items():
            columns = [column for _, column in params.list_columns(name)]
            save_extra_columns(cohort, columns, staging, name)
    write_csv(split, layout.SPLIT)


def _open_cohorts(params: Params) -> Cohorts:
    """Return the stores, with all the user's columns if present, or else the saved ones."""
    sources = params.cohort_sources
    has_tables = not inputs.find_missing_files(params, *inputs.COHORT_FILE_KEYS)
    if has_tables and all(source.features.exists() for source in sources.values()):
        cohorts = load_source_cohorts(params.data, params.split.per)
        return {name: open_cohort(name, cohort.table) for name, cohort in cohorts.items()}
    try:
        return {name: open_cohort(name) for name in sources}
    except FileNotFoundError:
        raise InputError(f"{layout.COLUMNS} is missing. Run `dvc pull`.") from None
