"""A comparison's tables, indexed for the lookups that its sentences, tables and figures share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from bagshift.report.audit_index import filter_rows, index_rows
from bagshift.report.formatting import Row, Scale, is_missing
from bagshift.report.selectors import REFERENCE, describe_selector
from bagshift.results.audit_tables import AuditTables
from bagshift.stats.hypothesis_tests import SIGNIFICANCE_LEVEL

MAX_SELECTORS, MAX_NAME_LENGTH = 8, 32


@dataclass(frozen=True, eq=False)
class IndexedComparison:
    """The result of `bagshift.compare`. A difference is a model's score minus the first model's.

    Attributes:
        result: The comparison's metadata and tables.
        selected_metric: The metric to present. If empty, the primary one.
        selected_selectors: The selectors to present. If empty, those with the largest losses.
    """

    result: AuditTables
    selected_metric: str = ""
    selected_selectors: Sequence[str] = ()

    @cached_property
    def scale(self) -> Scale:
        return Scale.from_name(self.selected_metric or self.result.metadata.primary_metric)

    @cached_property
    def labels(self) -> dict[str, str]:
        """Each audit's label in the report by its name: the name, or a number if one is long."""
        names = list(self.result.metadata.compared or ())
        if max(map(len, names)) <= MAX_NAME_LENGTH and "Selector" not in names:
            return {name: name for name in names}
        return {name: f"model {number}" for number, name in enumerate(names, start=1)}

    @property
    def models(self) -> list[str]:
        """The labels. The first is the baseline."""
        return list(self.labels.values())

    @property
    def legend(self) -> str:
        """Sentences that define the numbered labels, or "" if the names are used."""
        return "".join(
            f"{label.title()} is {name}. " for name, label in self.labels.items() if label != name
        )

    @property
    def is_label_free(self) -> bool:
        """Whether the metric measures only the deviation from the reference view."""
        levels = (self.get_level(model, REFERENCE)["mean"] for model in self.models)
        return not self.result.metadata.labelled and not any(levels)

    @cached_property
    def selectors(self) -> list[str]:
        return list(self.result.tables["configurations"]["selector"].unique())

    @cached_property
    def ranked_selectors(self) -> list[str]:
        """The selectors other than the reference, by the largest loss of any model."""

        def get_max_loss(selector: str) -> float:
            changes = (self.get_level(model, selector)["change_estimate"] for model in self.models)
            return max(
                0 if is_missing(change) else self.scale.to_loss(change) for change in changes
            )

        return sorted(self.selectors[1:], key=get_max_loss, reverse=True)

    @property
    def main_selectors(self) -> list[str]:
        """`selected_selectors`, or the reference and those with the largest losses."""
        shown = {REFERENCE, *self.ranked_selectors[:MAX_SELECTORS]}
        return list(self.selected_selectors or (name for name in self.selectors if name in shown))

    @cached_property
    def differences(self) -> pd.DataFrame:
        """`comparisons` by label, with `significant`: a claim that survives Holm's adjustment."""
        table = self._apply_labels("comparisons", "configuration", "baseline")
        # A comparison of release 0.2.0 has no p-values, and its claims stand.
        is_significant = table["claim"] & ~(table["p_adjusted"] > SIGNIFICANCE_LEVEL)
        return table.assign(significant=is_significant)

    def get_level(self, model: str, selector: str) -> Row:
        return self._levels[model, selector]

    def get_difference(self, model: str, selector: str, quantity: str = "level") -> Row:
        return self._differences[model, selector, quantity]

    def describe(self, selector: str) -> str:
        return describe_selector(selector, "patches")

    def _apply_labels(self, table_name: str, *columns: str) -> pd.DataFrame:
        table = self.result.tables[table_name]
        return table.assign(**{column: table[column].map(self.labels) for column in columns})

    @cached_property
    def _levels(self) -> dict[tuple[Any, ...], Row]:
        table = self._apply_labels("configurations", "configuration")
        return index_rows(filter_rows(table, metric=self.scale.name), ["configuration", "selector"])

    @cached_property
    def _differences(self) -> dict[tuple[Any, ...], Row]:
        table = filter_rows(self.differences, metric=self.scale.name)
        return index_rows(table, ["configuration", "selector", "quantity"])
