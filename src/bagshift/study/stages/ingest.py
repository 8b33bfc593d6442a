"""The stage `ingest`: validate the user's files, and convert them to versioned stores."""

import logging
from dataclasses import replace

from bagshift.core.atomic_io import write_json
from bagshift.core.errors import raise_problems
from bagshift.core.output_directory import OutputDirectory
from bagshift.data.store import open_store
from bagshift.data.text_embeddings import read_report_embeddings
from bagshift.study import inputs, layout, stores
from bagshift.study.checks import check_cohorts
from bagshift.study.cohorts import drop_extra_columns, load_source_cohorts
from bagshift.study.params import Params
from bagshift.study.splitting import check_patients_known

logger = logging.getLogger("bagshift")


def run(params: Params) -> None:
    stores.restore_stores()
    raise_problems(
        inputs.find_missing_files(params, *inputs.COHORT_FILE_KEYS, "texts", "embeddings")
    )
    cohorts, reports = load_source_cohorts(params.data, params.split.per), None
    check_patients_known(main := cohorts[None], params.split, params.calibrates)
    check_cohorts(params, cohorts)
    if source := params.data.reports:
        reports, notes = read_report_embeddings(
            main.ids, source.texts, source.embeddings, source.encoder
        )
        cohorts[None] = replace(main, notes=(*main.notes, *notes))
    for note in cohorts[None].notes:
        logger.info("%s", note)

    stores.write_stores(params, {name: drop_extra_columns(cohorts[name]) for name in cohorts})
    store = open_store(layout.STORE)
    with OutputDirectory(layout.TARGETS, "study").stage() as staging:
        write_json(staging / layout.ORIGIN.name, {"simulated": store[store.ids[0]].simulated})
        if reports is not None:
            reports.save(staging / layout.REPORTS.name)
