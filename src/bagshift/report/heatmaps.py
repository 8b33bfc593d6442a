"""`Heatmap`: a slide's attention and contributions, as a table, a figure and QuPath tiles."""

import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_hex
from matplotlib.figure import Figure
from PIL import Image
from scipy.special import softmax

from bagshift.analyses.attribution import Attribution
from bagshift.core.atomic_io import write_json, write_text
from bagshift.core.errors import InputError, suggest_name
from bagshift.core.output_directory import OutputDirectory
from bagshift.data.bag import Bag
from bagshift.data.csv_files import write_csv
from bagshift.report.formatting import SIMULATED
from bagshift.report.maps import make_file_stems
from bagshift.report.plots import Plot, format_label
from bagshift.report.tissue import compute_aspect_ratio, draw_patches

logger = logging.getLogger("bagshift")

FORMAT_VERSION = 1
INDEX_FILE = "heatmaps.json"
MEASUREMENTS = {
    "attention": "Attention",
    "attention_percentile": "Attention percentile",
    "patch_margin": "Patch margin",
    "contribution": "Contribution",
}
"""The columns that can be drawn, and their names in QuPath."""
COLOUR_LEVELS = 64
COLOUR_QUANTILE = 0.999
"""Colours saturate at this quantile of the magnitudes, so that one patch does not set the scale."""


@dataclass(frozen=True, eq=False, repr=False)
class Heatmap:
    """The result of `bagshift.heatmap`."""

    table: pd.DataFrame
    """One row per patch, in the bag's order. The manual's page on heatmaps lists the columns."""
    decision: str | None
    """The decision that is explained. None for a value without a threshold."""
    runner_up: str | None
    """The highest-scoring other decision."""
    margin: float
    """The score of `decision` minus that of `runner_up`, or else the predicted value."""
    bag: Bag = field(kw_only=True)
    """The slide, or the patient's slides."""

    @classmethod
    def from_attribution(cls, attribution: Attribution, bag: Bag, model_id: str) -> Self:
        sizes, scores = list(map(len, bag.slides)), attribution.scores
        if scores is None and attribution.decision:  # `score` then depends on the decision.
            model_id += f" for {attribution.decision}"
        columns: dict[str, Any] = {
            "slide_id": np.repeat(bag.part_ids, sizes),
            "row": np.concatenate(list(map(np.arange, sizes))),
            "name": bag.names,
            **({} if bag.coords is None else {"x": bag.coords[:, 0], "y": bag.coords[:, 1]}),
            "score": attribution.patch_margins if scores is None else scores,
            "attention": None if scores is None else softmax(scores),
            "attention_percentile": None
            if scores is None
            else 100 * pd.Series(scores).rank(pct=True),
            "patch_margin": attribution.patch_margins,
            "contribution": attribution.contributions,
            "model": model_id,
            "simulated_data": bag.simulated or None,
        }
        table = pd.DataFrame({name: value for name, value in columns.items() if value is not None})
        return cls(table, attribution.decision, attribution.runner_up, attribution.margin, bag=bag)

    def plot(self, column: str | None = None, *, ax: Axes | None = None) -> Figure:
        """Draw the map over the slide's thumbnail, if it has one.

        Args:
            column: the column to colour by. By default, the attention percentile and the
                contribution side by side, or the first of them if `ax` is given.
            ax: the matplotlib axes to draw one slide in. By default, a new figure is made.

        Raises:
            InputError: if the bag has no coordinates, or the table has no such column.
        """
        available = [name for name in MEASUREMENTS if name in self.table]
        if column not in (None, *available):
            raise InputError(f"Cannot draw {column!r}. {suggest_name(str(column), available)}")
        defaults = [name for name in ("attention_percentile", "contribution") if name in available]
        columns: list[str] = [column] if column else [*defaults]
        if ax is None:
            return self._make_plot(columns).build_figure(self.bag.simulated)
        self._draw_map(ax, columns[0])
        if self.bag.simulated:
            ax.set_title(f"{ax.get_title()} (simulated)")
        return ax.get_figure(root=True)  # type: ignore[return-value]

    def save(self, directory: str | Path) -> Path:
        """Write each slide's table, PNG and GeoJSON, as `bagshift heatmap` does.

        Args:
            directory: replaces the heatmaps that it holds, if any.

        Returns:
            The directory.
        """
        return save_heatmaps([self], self.bag.part_ids, Path(directory))

    def save_geojson(self, path: str | Path) -> None:
        """Write one QuPath tile per patch, in level-0 pixels, with a measurement per column.

        Raises:
            InputError: if the coordinates cannot be converted to level-0 pixels.
        """
        corners, side = self.bag.pixel_geometry()
        square = side * np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]])
        rings = ((corners - self.bag.bounds_origin)[:, None] + square).tolist()
        measurements = self.table.filter(MEASUREMENTS).rename(columns=MEASUREMENTS)
        properties = {"objectType": "tile"} | ({"name": SIMULATED} if self.bag.simulated else {})
        features = [
            {
                "type": "Feature",
                "geometry": {"type": "Polygon", "coordinates": [ring]},
                "properties": properties | {"measurements": values},
            }
            for ring, values in zip(rings, measurements.to_dict("records"), strict=True)
        ]
        write_text(Path(path), json.dumps({"type": "FeatureCollection", "features": features}))

    def __repr__(self) -> str:
        outcome = f"{self.decision!r} over {self.runner_up!r} by " if self.decision else ""
        suffix = ", simulated" * self.bag.simulated
        return (
            f"Heatmap({self.bag.id!r}: {outcome}{self.margin:.3g}, {len(self.table):,} "
            f"patches{suffix})"
        )

    def _split_by_slide(self) -> list[Self]:
        return [
            replace(self, table=self.table[self.table["slide_id"] == slide.id], bag=slide)
            for slide in self.bag.slides
        ]

    def _make_plot(self, columns: list[str]) -> Plot:
        slides = self._split_by_slide()
        ratios = [
            compute_aspect_ratio(slide.table, slide.bag.patch_geometry()[1]) for slide in slides
        ]

        def draw(figure: Figure) -> None:
            panels = figure.subplots(len(slides), len(columns), squeeze=False)
            for row, column_index in np.ndindex(panels.shape):
                slides[row]._draw_map(panels[row, column_index], columns[column_index])

        height = sum(0.9 + min(6.8 / len(columns) * ratio, 5) for ratio in ratios)
        return Plot("heatmap", "", "", height, draw)

    def _draw_map(self, axes: Axes, column: str) -> None:
        bag, values = self.bag, self.table[column].to_numpy()
        side = bag.patch_geometry()[1]
        is_signed = column in ("patch_margin", "contribution")
        limit = float(np.quantile(np.abs(values), COLOUR_QUANTILE, method="higher")) or 1.0
        limit = 100.0 if column == "attention_percentile" else limit
        scale = ScalarMappable(
            Normalize(-limit * is_signed, limit), "coolwarm" if is_signed else "viridis"
        )
        levels = np.rint(values.clip(-limit, limit) / limit * COLOUR_LEVELS)
        # Where patches overlap, the larger magnitude is drawn last.
        layers = [
            (levels == level, to_hex(tuple(scale.to_rgba(limit * level / COLOUR_LEVELS))), False)
            for level in sorted(np.unique(levels), key=abs)
        ]
        opacity = 1.0
        if bag.thumbnail and bag.extent and bag.unit == "px":
            opacity = 0.7
            with Image.open(bag.thumbnail) as image:
                axes.imshow(image.convert("RGB"), extent=(0, *bag.extent, 0))
        draw_patches(axes, self.table, side, layers, opacity)
        label = MEASUREMENTS[column]
        if is_signed and self.decision:
            label += format_label(f": {self.runner_up} (−) to {self.decision} (+)", 60)
        extend = "neither" if np.abs(values).max() <= limit else "both" if is_signed else "max"
        axes.figure.colorbar(
            scale,
            ax=axes,
            location="bottom",
            shrink=0.7,
            aspect=35,
            label=label,
            extend=extend,
            panchor=False,
        ).ax.locator_params(nbins=5)
        axes.set_title(format_label(bag.id, 48))


def save_heatmaps(heatmaps: Iterable[Heatmap], slide_ids: Iterable[str], directory: Path) -> Path:
    """Replace the heatmaps in `directory`. `slide_ids` lists every slide of `heatmaps`."""
    stems, index, problems = make_file_stems(slide_ids), [], []
    output_directory = OutputDirectory(directory, "heatmaps")
    output_directory.check_writable(f"{stem}.csv" for stem in stems.values())
    with output_directory.stage(last=INDEX_FILE) as staging:
        for slide in (slide for heatmap in heatmaps for slide in heatmap._split_by_slide()):
            stem = stems[slide.bag.id]
            write_csv(slide.table, staging / f"{stem}.csv")
            try:
                slide.plot().savefig(staging / f"{stem}.png")
                slide.save_geojson(staging / f"{stem}.geojson")
            except InputError as error:
                problems.append(error)
            index.append(
                {
                    "slide_id": slide.bag.id,
                    "file_stem": stem,
                    "decision": slide.decision,
                    "runner_up": slide.runner_up,
                    "margin": slide.margin if np.isfinite(slide.margin) else None,
                }
            )
        write_json(staging / INDEX_FILE, {"format": FORMAT_VERSION, "slides": index})
    if problems:
        logger.warning(
            "Warning: %d of %d slides have a table but no GeoJSON. %s",
            *(len(problems), len(index), problems[0]),
        )
    return directory
