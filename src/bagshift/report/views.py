"""An audit's predictions for single views, paired with those for their reference views."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from bagshift.report.audit_index import IndexedAudit, filter_rows
from bagshift.report.selectors import REFERENCE
from bagshift.stats.sample import Floats, Ints, gather_columns


@dataclass(frozen=True, eq=False)
class ViewTable:
    """V rows of `audit`'s predictions, which are all under one selector."""

    audit: IndexedAudit
    rows: pd.DataFrame

    @classmethod
    def from_selector(cls, audit: IndexedAudit, selector: str) -> Self:
        return cls(audit, audit.get_views(selector))

    @classmethod
    def from_first_seed(cls, audit: IndexedAudit, selector: str, **values: Any) -> Self:
        """Return the first seed's rows in which each named column has the given value."""
        rows = filter_rows(audit.get_views(selector), **values)
        return cls(audit, audit.filter_seed(rows, audit.seeds[0]))

    @classmethod
    def from_mapped_model(cls, audit: IndexedAudit, selector: str, **values: Any) -> Self:
        """As `from_first_seed`, for the model that each slide's map shows."""
        rows = filter_rows(audit.get_views(selector), **values)
        return cls(audit, filter_mapped_model(audit, rows))

    @cached_property
    def reference(self) -> ViewTable:
        """For each row, the reference view of the same model and slide."""
        keys = ["model", "slide_id"]
        rows = self.rows[keys].merge(self.audit.get_views(REFERENCE), on=keys, how="left")
        return ViewTable(self.audit, rows)

    @property
    def values(self) -> Floats:
        """(V,) the first output, for a task without classes."""
        return self.rows[self.audit.task.columns[0]].to_numpy()

    @property
    def decisions(self) -> Ints:
        """(V,) indices into `audit.decisions`."""
        return self.rows["decision"].to_numpy(np.int64)

    @property
    def expected_decisions(self) -> Ints:
        """(V,) the correct decisions or, if no label determines them, the reference view's."""
        if not self.audit.has_true_decisions:
            return self.reference.decisions
        return np.asarray(self.audit.task.get_true_decisions(self.rows["label"].to_numpy()))

    def get_probabilities(self, class_indices: Ints) -> Floats:
        """Return each row's probability of its class in (V,) `class_indices`."""
        return gather_columns(self.rows[self.audit.task.columns].to_numpy(), class_indices)

    def compute_shifts(self, class_indices: Ints | None = None) -> Floats:
        """Return the (V,) changes from the reference view.

        They are in `values` or, with classes, in the probability of `class_indices`, which are by
        default the reference view's decisions.
        """
        if not self.audit.task.classes:
            return self.values - self.reference.values
        classes = self.reference.decisions if class_indices is None else class_indices
        return self.get_probabilities(classes) - self.reference.get_probabilities(classes)


def filter_mapped_model(audit: IndexedAudit, table: pd.DataFrame) -> pd.DataFrame:
    """Return each slide's rows for the candidate, or else the first model, of its first fold."""
    names = {
        fold_name: next((model for model in models if model.candidate), models[0]).name
        for fold_name, models in audit.folds.items()
    }
    slides = audit.tables["slide_facts"].drop_duplicates("slide_id").set_index("slide_id")
    return table[table["model"] == table["slide_id"].map(slides["part"].map(names))]


def describe_first_seed(audit: IndexedAudit) -> str:
    if len(audit.seeds) > 1:
        return audit.seeds[0]
    return "each fold's model" if len(audit.folds) > 1 else "the model"


def describe_mapped_model(audit: IndexedAudit) -> str:
    return "the candidate" if audit.candidates else describe_first_seed(audit)
