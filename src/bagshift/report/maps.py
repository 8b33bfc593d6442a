"""Blind-spot maps of scanned slides, as figures and as GeoJSON for QuPath."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import shapely

from bagshift.core.hashing import hash_json
from bagshift.report.audit_index import IndexedAudit, filter_rows
from bagshift.report.formatting import SIMULATED, format_percent
from bagshift.report.plots import GREEN, ORANGE, RED, TEXT_COLOUR, Plot, add_panels, format_label
from bagshift.report.tissue import compute_aspect_ratio, draw_patches

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_FRAGILE_SLIDES = 6
MAX_STEM_LENGTH = 100
RESERVED_FILE_NAME = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
UNCHANGED_COLOUR = "#9cc7e4"
DISTANCE_COLOURS = ("#fbe3cf", "#f5b27f", "#e57b32", "#a84300")


@dataclass(frozen=True)
class WindowLegend:
    """The categories by which a map colours the window around each anchor.

    Attributes:
        has_decisions: Whether the scan tracked a decision, as opposed to a value.
        labelled: Whether margins are relative to the label, as opposed to the reference view.
    """

    has_decisions: bool
    labelled: bool

    @classmethod
    def from_audit(cls, audit: IndexedAudit) -> Self:
        has_decisions = "predicted" in audit.tables.get("scan", ())
        return cls(
            has_decisions,
            audit.has_true_decisions if has_decisions else "label" in audit.tables["slides"],
        )

    @property
    def target_name(self) -> str:
        return "the label" if self.labelled else "the whole slide's prediction"

    @property
    def entries(self) -> list[tuple[str, str]]:
        """The colour and label of each category of `categorize`, from best to worst."""
        if not self.has_decisions:
            labels = [f"Nearest to {self.target_name}", "", "", "Furthest from it"]
            return list(zip(DISTANCE_COLOURS, labels, strict=True))
        return [
            (UNCHANGED_COLOUR, "Keeps the decision"),
            (GREEN, "Right, unlike the whole slide"),
            (ORANGE, "Wrong, as the whole slide is"),
            (RED, "Changes it, and is wrong" if self.labelled else "Changes the decision"),
        ]

    def categorize(self, anchors: pd.DataFrame) -> list[np.ndarray]:
        """Return a mask per category. A margin is positive if correct, or minus a distance."""
        flipped, margins = anchors["flipped"].to_numpy(bool), anchors["margin"].to_numpy()
        if not self.has_decisions:
            edges = np.linspace(np.nanmin(-margins), np.nanmax(-margins), 5)[1:-1]
            groups = np.searchsorted(edges, -margins)
        else:
            is_correct = (margins > 0) | ((margins == 0) & ~flipped)
            groups = np.where(flipped, np.where(is_correct, 1, 3), np.where(is_correct, 0, 2))
        return [(groups == group) & ~np.isnan(margins) for group in range(4)]

    def is_reference_wrong(self, anchors: pd.DataFrame) -> bool:
        """Return whether the decision on the reference view is wrong."""
        return self.has_decisions and bool(np.any(self.categorize(anchors)[1:3]))


def make_file_stems(slide_ids: Iterable[str]) -> dict[str, str]:
    """Return a portable, unique file stem per slide id: the id, with a hash if needed."""
    sanitized = {
        slide_id: re.sub(r"[^A-Za-z0-9_.-]|^[.-]", "_", slide_id)[:MAX_STEM_LENGTH]
        for slide_id in slide_ids
    }
    counts = Counter(name.lower() for name in sanitized.values())
    return {
        slide_id: name
        if name == slide_id and counts[name.lower()] == 1 and not RESERVED_FILE_NAME.match(name)
        else f"{name.replace('.', '_')}~{hash_json(slide_id)[:12]}"  # Sanitized ids have no tilde.
        for slide_id, name in sanitized.items()
    }


def rank_scanned_slides(audit: IndexedAudit) -> pd.DataFrame:
    """Return one row per scanned slide for the mapped model, the most fragile first."""
    anchors, scan = audit.tables["blind_spots"].dropna(subset="margin"), audit.tables["scan"]
    slides = anchors.groupby("slide_id").agg(
        flips=("flipped", "mean"), margin=("margin", "min"), unit=("unit", "first")
    )
    slides["in_pixels"] = slides.pop("unit") == "px"
    slides["exact"] = scan.groupby("slide_id")["exact"].all()
    return slides.sort_values(["flips", "margin"], ascending=[False, True], kind="stable")


def get_fragile_slides(audit: IndexedAudit) -> dict[str, tuple[pd.DataFrame, bool]]:
    """Return the anchors of the most fragile slides, and whether each scan is exhaustive."""
    anchors = audit.tables["blind_spots"]
    exact = rank_scanned_slides(audit)["exact"][:MAX_FRAGILE_SLIDES]
    return {
        slide_id: (filter_rows(anchors, slide_id=slide_id), bool(is_exact))
        for slide_id, is_exact in exact.items()
    }


def make_blind_spot_plot(
    slides: Sequence[tuple[pd.DataFrame, bool]], size: int, model_name: str, legend: WindowLegend
) -> Plot:
    """Return maps of `slides`, each given as its anchors and whether they are exhaustive."""
    columns = min(len(slides), 3)
    aspect_ratio = np.median(
        [compute_aspect_ratio(anchors, anchors["side"].iloc[0]) for anchors, _ in slides]
    )

    def draw(figure: Figure) -> None:
        from matplotlib.lines import Line2D
        from matplotlib.patches import Patch

        for axes, slide in zip(add_panels(figure, len(slides), 3), slides, strict=True):
            _draw_map(axes, *slide, legend)
        is_present = np.any(
            [[mask.any() for mask in legend.categorize(anchors)] for anchors, _ in slides], axis=0
        )
        entries = compress(legend.entries, is_present)
        handles: list[Any] = [Patch(color=colour, label=text) for colour, text in entries if text]
        handles.append(
            Line2D([], [], color=TEXT_COLOUR, marker="s", ms=3, ls="", label="In the worst window")
        )
        title = f"The {size}-patch window around this patch"
        figure.legend(handles=handles, loc="outside lower center", ncols=3, title=title)

    prefix = f"The most fragile slides, up to {MAX_FRAGILE_SLIDES}, for {model_name}. " * (
        len(slides) > 1
    )
    caption = f"{prefix}A patch's colour shows the prediction from the window around it."
    if not all(exact for _, exact in slides):
        caption += " Only the sampled anchors are drawn, enlarged on large slides."
    height = 0.8 + -(-len(slides) // 3) * (
        0.55 + min(6.6 / columns * min(float(aspect_ratio), 0.75), 3.2)
    )
    return Plot("blind-spots", "The prediction from each window", caption, height, draw)


def _draw_map(axes: Axes, patches: pd.DataFrame, exact: bool, legend: WindowLegend) -> None:
    is_anchor, colours = patches["margin"].notna(), [colour for colour, _ in legend.entries]
    layers = [
        (mask, colour, False)
        for mask, colour in zip(legend.categorize(patches), colours, strict=True)
    ]
    layers.append((patches["in_worst"].to_numpy(bool), TEXT_COLOUR, True))
    side = float(patches["side"].iloc[0])
    if not exact:  # A few scattered patches of a large slide would be too small to see.
        side = max(side, np.ptp(patches[["x", "y"]].to_numpy(float), axis=0).max() / 50)
    draw_patches(axes, patches, side, layers)
    windows = f"{is_anchor.sum():,} {'' if exact else 'sampled '}windows"
    if legend.has_decisions:
        outcome = f"{format_percent(patches['flipped'][is_anchor].mean())} of {windows} flip"
    else:
        outcome = f"The worst of {windows} is {-patches['margin'].min():.3g} off"
    warning = "\nThe whole slide is wrong" * legend.is_reference_wrong(patches)
    axes.set_title(f"{format_label(patches['slide_id'].iloc[0])}\n{outcome}{warning}", size=7.5)


def render_geojson(
    patches: pd.DataFrame, size: int, exact: bool, simulated: bool, legend: WindowLegend
) -> str:
    """Return GeoJSON of the anchors whose window flips the decision, and the worst window.

    If the reference decision is wrong, a flip may be correct, so correct and wrong windows are
    annotated too.
    """
    prefix = f"Anchors whose window({size})"
    layers = [("Blind spot", f"{prefix} flips the decision", RED, patches["flipped"].to_numpy())]
    if legend.is_reference_wrong(patches):
        _, correct, wrong_unflipped, wrong_flipped = legend.categorize(patches)
        layers.append(
            ("Wrong window", f"{prefix} is wrong", ORANGE, wrong_flipped | wrong_unflipped)
        )
        layers.append(("Right window", f"{prefix} is right", GREEN, correct))
    layers.append(
        ("Worst window", f"Worst window({size})", "#000000", patches["in_worst"].to_numpy())
    )
    corners = patches[["x", "y"]].to_numpy(float) - patches[["bounds_x", "bounds_y"]].to_numpy()
    side = float(patches["side"].iloc[0])
    features: list[dict[str, Any]] = [
        {
            "type": "Feature",
            "geometry": json.loads(shapely.to_geojson(merge_patches(corners[mask], side))),
            "properties": {
                "objectType": "annotation",
                "name": name + ", of a sample" * (not exact) + f". {SIMULATED}" * simulated,
                "classification": {"name": kind, "color": list(bytes.fromhex(colour[1:]))},
                "measurements": {"Patches": int(mask.sum())},
            },
        }
        for kind, name, colour, mask in layers
        if mask.any()
    ]
    return json.dumps({"type": "FeatureCollection", "features": features}) + "\n"


def merge_patches(corners: np.ndarray, side: float) -> shapely.Geometry:
    """Return the union of square patches. Runs within a row are merged first, for speed."""
    x, y = corners[np.lexsort(corners.T)].T
    breaks = np.flatnonzero((np.diff(y) != 0) | (np.diff(x) > side))
    first, last = np.r_[0, breaks + 1], np.r_[breaks, len(x) - 1]
    rows = shapely.box(x[first], y[first], x[last] + side, y[first] + side)
    return shapely.orient_polygons(shapely.union_all(rows))
