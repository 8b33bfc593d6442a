"""Counter-based random sampling: each draw is a pure function of a 64-bit key.

NumPy's generators may change their streams between releases. This module uses only integer
arithmetic on a hash, so a draw is the same on every platform and in every release.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import xxhash
from numpy.typing import NDArray

from bagshift.selection.views import Rows

BLOCK_ELEMENT_COUNT = 1 << 16
"""The elements of a (views, rows) matrix to process at once, so that they fit in CPU cache."""
SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
SPLITMIX_ROUNDS = (
    (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)),
    (np.uint64(27), np.uint64(0x94D049BB133111EB)),
)


def make_key(*parts: object) -> int:
    """Return a 64-bit hash of the string forms of `parts`."""
    return make_keys(parts[:-1], [str(parts[-1])])[0]


def make_keys(parts: Sequence[object], suffixes: Sequence[str]) -> list[int]:
    """Return `make_key(*parts, suffix)` for each suffix."""
    prefix = "".join([f"{part!s}\0" for part in parts])
    return [xxhash.xxh3_64_intdigest(f"{prefix}{suffix}".encode()) for suffix in suffixes]


def compute_priorities(keys: Sequence[int], row_count: int) -> NDArray[np.uint64]:
    """Return (keys, row_count) random sort keys. SplitMix64 is a bijection, so no two rows tie."""
    state = np.array(keys, dtype=np.uint64)[:, None] + _compute_increments(row_count)
    for shift, multiplier in SPLITMIX_ROUNDS:
        state ^= state >> shift
        state *= multiplier
    return state


@lru_cache(8)
def _compute_increments(row_count: int) -> NDArray[np.uint64]:
    return np.arange(1, row_count + 1, dtype=np.uint64) * SPLITMIX_INCREMENT


def shuffle_names(names: Sequence[str], *salt: object) -> list[str]:
    """Return `names` in a random order that depends on `salt`, and not on their input order."""
    return sorted(names, key=lambda name: make_key(*salt, name))


def sample_uniform_rows(keys: Sequence[int], row_count: int, size: int) -> list[Rows]:
    """Return, per key, `size` of `row_count` rows, sampled uniformly without replacement."""
    return [
        rows
        for block in split_into_blocks(len(keys), row_count)
        for rows in find_smallest_columns(compute_priorities(keys[block], row_count), size)
    ]


def split_into_blocks(view_count: int, row_count: int) -> list[slice]:
    """Return slices of the views that cut a (view_count, row_count) matrix into blocks."""
    block_height = max(1, BLOCK_ELEMENT_COUNT // row_count)
    return [slice(start, start + block_height) for start in range(0, view_count, block_height)]


def find_smallest_columns(values: NDArray[np.number], size: int) -> NDArray[np.int64]:
    """Return the (views, size) ascending column indices of the smallest `values` of each view.

    Ties go to the lower column.
    """
    view_count, column_count = values.shape
    cutoffs = np.partition(values, size - 1, axis=1)[:, size - 1]
    flat_indices = np.flatnonzero(values <= cutoffs[:, None])
    if len(flat_indices) > view_count * size:
        # Drop each view's excess, which is the last of its values that equal its cutoff.
        view_indices = flat_indices // column_count
        counts = np.bincount(view_indices)
        is_tied = values.ravel()[flat_indices] == cutoffs[view_indices]
        cumulative_ties = np.cumsum(is_tied)
        later_ties = cumulative_ties[np.cumsum(counts) - 1][view_indices] - cumulative_ties
        flat_indices = flat_indices[~is_tied | (later_ties >= (counts - size)[view_indices])]
    columns = flat_indices.reshape(view_count, size)
    if view_count > 1:
        columns -= np.arange(0, view_count * column_count, column_count)[:, None]
    return columns
