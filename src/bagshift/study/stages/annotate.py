"""The stage `annotate`: store the lesion overlaps and evidence labels, which only audits read."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from bagshift.analyses.annotations import measure_cohort_lesions
from bagshift.config.study import EVALUATION_ONLY_FIELDS
from bagshift.core.errors import raise_problems
from bagshift.core.output_directory import OutputDirectory
from bagshift.data.cohort import Cohort
from bagshift.data.store import open_store
from bagshift.study import inputs, layout
from bagshift.study.params import Params
from bagshift.study.splitting import read_split, select_role


def run(params: Params) -> None:
    raise_problems(inputs.find_missing_files(params, *EVALUATION_ONLY_FIELDS))
    with OutputDirectory(layout.LESIONS, "study").stage() as staging:
        for name, source in params.cohort_sources.items():
            cohort = open_store(layout.get_store_directory(name))
            if name is None:
                cohort = select_role(cohort, read_split(), "test")
            directory = staging / layout.get_audit_directory(name)
            annotated_cohort = replace(cohort, annotations=source.annotations)
            if annotations := measure_cohort_lesions(annotated_cohort, params.evaluate.groups):
                annotations.save(directory)
            if source.evidence:
                _save_evidence(cohort.with_evidence(source.evidence), directory / layout.EVIDENCE)


def _save_evidence(cohort: Cohort, path: Path) -> None:
    """Write the cohort's evidence labels, without the source table's other columns and cases."""
    rows = [(key, *entry) for key, labels in cohort.marks.items() for entry in labels.items()]
    instance_column = "image" if isinstance(rows[0][1], str) else "row"
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(rows, columns=["slide_id", instance_column, "evidence"]).to_csv(path, index=False)
