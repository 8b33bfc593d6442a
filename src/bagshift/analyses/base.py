"""`Analysis`: the base class of everything that turns predictions into result tables."""

from typing import Any, ClassVar

import pandas as pd

from bagshift.analyses.estimator import Estimator
from bagshift.inference.encoded_slide import EncodedSlide
from bagshift.inference.predictions import Predictions

type Tables = dict[str, pd.DataFrame]


class Analysis:
    """Turns predictions into tables. Every hook is optional, and they run in this order.

    `on_slide` and `keep` run only during inference, and are for work that needs the model or the
    features. The other hooks also run on a saved audit, so they must use only their arguments.
    """

    name: ClassVar[str]
    """The name of the table that the default `keep` returns."""
    thread_safe: ClassVar[bool] = True
    """Whether `on_slide` may run on several slides concurrently."""

    def check(self, estimator: Estimator) -> None:
        """Raise `InputError`, before inference, if the analysis cannot run on this cohort."""

    def on_slide(self, slide: EncodedSlide) -> Any:
        """Return the result for one slide.

        This may run in a worker process, so changes to `self` are lost.
        """

    def keep(self, slide_results: list[Any], predictions: Predictions, /) -> Tables:
        """Return the tables to save with the predictions, by name.

        Args:
            slide_results: `on_slide`'s result for each row of `predictions.slides`. By default
                each non-empty dictionary becomes a row of the table `name`.
            predictions: The outputs of inference.
        """
        slide_ids = predictions.slides["slide_id"]
        rows = [
            {"slide_id": slide_id} | row
            for slide_id, row in zip(slide_ids, slide_results, strict=True)
            if row
        ]
        return {self.name: pd.DataFrame(rows)} if rows else {}

    def tables(self, predictions: Predictions, estimator: Estimator) -> Tables:
        """Return the result tables, by name. The tables of `keep` are in `predictions.kept`."""
        return {}

    def summary(self, predictions: Predictions, estimator: Estimator) -> dict[str, Any]:
        """Return the entries to add to summary.json."""
        return {}

    def notes(self, predictions: Predictions, estimator: Estimator) -> list[str]:
        """Return the caveats to show in the report, as sentences."""
        return []
