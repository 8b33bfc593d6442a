"""Nearest neighbours, stripes, connected components and even orders of patch coordinates."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from bagshift.data.stride_inference import GRID_TOLERANCE
from bagshift.selection.rng import compute_priorities, find_smallest_columns, split_into_blocks
from bagshift.selection.views import Rows

type Coords = NDArray[np.float64]

ANCHORS_PER_TILE = 64
MAX_CELLS_PER_PATCH = 64
"""On a sparser lattice, a k-d tree search is faster than labelling a binary mask."""
HILBERT_BITS = 16
"""The Hilbert curve fills a grid of 2¹⁶ × 2¹⁶ cells, which is finer than any tiling."""


def find_nearest_rows(coords: Coords, centres: Coords, size: int) -> NDArray[np.int64]:
    """Return the (centres, size) ascending rows nearest to each centre. Ties go to lower rows."""
    x, y = np.ascontiguousarray(coords.T)
    row_blocks = []
    for block in split_into_blocks(len(centres), len(coords)):
        dx, dy = x - centres[block, :1], y - centres[block, 1:]
        dx *= dx
        dy *= dy
        dx += dy  # The squared distance, computed in place.
        row_blocks.append(find_smallest_columns(dx, size))
    return np.concatenate(row_blocks)


def iter_windows(coords: Coords, size: int) -> Iterator[tuple[Rows, NDArray[np.int64]]]:
    """Yield (anchors, windows) tile by tile, with each patch as an anchor once.

    The windows equal those of `find_nearest_rows`, but only a disc around each tile is searched.
    If `size` patches lie within r of the tile's centre, an anchor at distance d from it has its
    whole window, ties included, within r + 2d of that centre.
    """
    from scipy.spatial import KDTree

    tree = KDTree(coords)
    for anchors in _split_into_tiles(coords, np.arange(len(coords))):
        points = coords[anchors]
        centre = (points.min(axis=0) + points.max(axis=0)) / 2
        radius = tree.query(centre, [size])[0][0] + 2 * np.hypot(*(points - centre).T).max()
        candidates = np.array(
            tree.query_ball_point(centre, radius * (1 + 1e-9), return_sorted=True)
        )
        yield anchors, candidates[find_nearest_rows(coords[candidates], points, size)]


def _split_into_tiles(coords: Coords, rows: Rows) -> Iterator[Rows]:
    """Yield compact groups of `rows`, by recursive bisection along the longer axis."""
    if len(rows) <= ANCHORS_PER_TILE:
        yield rows
        return
    points = coords[rows]
    positions = points[:, np.ptp(points, axis=0).argmax()]
    for half in np.array_split(rows[np.argsort(positions, kind="stable")], 2):
        yield from _split_into_tiles(coords, half)


def find_stripe_rows(coords: Coords, anchor: int, axis: int, size: int) -> Rows:
    """Return the `size` rows nearest to the line through `anchor` along `axis`.

    Ties go to the rows nearer to the anchor.
    """
    offsets = np.abs(coords - coords[anchor])
    line_distances = offsets[:, 1 - axis]
    candidates = np.flatnonzero(line_distances <= np.partition(line_distances, size - 1)[size - 1])
    order = np.lexsort((offsets[candidates, axis], line_distances[candidates]))
    return np.sort(candidates[order[:size]])


def rank_components(slides: Iterable[tuple[Coords, float | None]]) -> NDArray[np.int64]:
    """Return the rank of each patch's 8-connected component: by size, then by first row.

    `slides` holds each slide's coordinates and grid step. Adjacency is defined by distance, since
    CLAM starts a new lattice at each tissue contour.
    """
    slide_labels, component_count = [], 0
    for coords, step in slides:
        labels = _label_lattice_components(coords, step) if step else None
        if labels is None:
            labels = _label_components(coords, step or 0)
        slide_labels.append(component_count + labels)
        component_count += int(labels.max()) + 1
    all_labels = np.concatenate(slide_labels)
    _, first_rows, sizes = np.unique(all_labels, return_index=True, return_counts=True)
    return np.argsort(np.lexsort((first_rows, -sizes)))[all_labels]


def _label_components(coords: Coords, step: float) -> NDArray[np.int32]:
    """Return each patch's component label, from 0, using a k-d tree to find adjacent pairs."""
    from scipy.sparse import coo_array, csgraph
    from scipy.spatial import KDTree

    tree = KDTree(coords, balanced_tree=False)
    sources, targets = tree.query_pairs(
        step * (1 + GRID_TOLERANCE), p=np.inf, output_type="ndarray"
    ).T
    graph = coo_array((np.ones(len(sources), bool), (sources, targets)), shape=(len(coords),) * 2)
    return csgraph.connected_components(graph, directed=False)[1]


def _label_lattice_components(coords: Coords, step: float) -> NDArray[np.int32] | None:
    """Label components with a binary mask. Return None unless `coords` form a dense lattice."""
    from scipy import ndimage

    x, y = ((positions - positions.min()) / step for positions in coords.T)
    if (x.max() + 1) * (y.max() + 1) > MAX_CELLS_PER_PATCH * len(coords):
        return None
    columns, rows = x.astype(np.int64), y.astype(np.int64)
    if (columns != x).any() or (rows != y).any():
        return None
    tissue_mask = np.zeros((columns.max() + 1, rows.max() + 1), bool)
    tissue_mask[columns, rows] = True
    return ndimage.label(tissue_mask, np.ones((3, 3)))[0][columns, rows] - 1


def iter_even_orders(
    coords: Coords | None,
    row_count: int,
    keys: Sequence[int],
    parts: NDArray[np.int64] | None = None,
) -> Iterator[NDArray[np.int64]]:
    """Yield, per key, a permutation of the rows whose every prefix is spread over the tissue.

    The patches are sorted along a Hilbert curve, rotated by a random offset and visited in
    bit-reversed order. The rotation makes each patch equally likely at each position.

    Args:
        coords: (row_count, 2) positions. If None, each permutation is uniformly random.
        row_count: the number of rows.
        keys: 64 random bits each, as from `make_even_order_key`.
        parts: each row's slide index in a joined bag. A prefix then takes rows from each slide in
            proportion to its size.
    """
    if coords is None:
        return (np.argsort(compute_priorities([key], row_count)[0]) for key in keys)
    curve = np.lexsort((_compute_hilbert_indices(coords), *(() if parts is None else (parts,))))
    visit_order = _compute_bit_reversed_order(row_count)
    return (np.roll(curve, -(key % row_count))[visit_order] for key in keys)


def _compute_hilbert_indices(coords: Coords) -> NDArray[np.uint32]:
    """Return each point's position on a Hilbert curve that fills the points' bounding square."""
    offsets = coords - coords.min(axis=0)
    cells = offsets / (offsets.max() or 1) * ((1 << HILBERT_BITS) - 1)
    x, y = np.ascontiguousarray(cells.T, dtype=np.uint32)
    indices = np.zeros(len(coords), dtype=np.uint32)
    for bit in reversed(range(HILBERT_BITS)):
        x_bit, y_bit = (x >> bit) & 1, (y >> bit) & 1
        indices = (indices << 2) | ((3 * x_bit) ^ y_bit)
        # The two lower quadrants reflect the curve in a diagonal. Unsigned -1 sets every bit.
        lower_mask = y_bit - 1
        reflection = (lower_mask & -x_bit) ^ (lower_mask & (x ^ y))
        x, y = x ^ reflection, y ^ reflection
    return indices


def _compute_bit_reversed_order(count: int) -> NDArray[np.int64]:
    """Return `range(count)` in the order that the sequence 0, 1/2, 1/4, 3/4… first hits each."""
    visit_times = np.zeros(1, dtype=np.int64)
    while len(visit_times) < count:
        visit_times = np.concatenate([2 * visit_times, 2 * visit_times + 1])
    bin_starts = -(-np.arange(count) * len(visit_times) // count)
    return np.argsort(np.minimum.reduceat(visit_times, bin_starts))
