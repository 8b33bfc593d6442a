"""A ragged list of views, in the flat layout that models pool over."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

type Rows = NDArray[np.int64]
"""One view: a non-empty array of distinct row indices, in ascending order."""


@dataclass(frozen=True, eq=False)
class Views:
    """Concatenated views. View `v` is `rows[offsets[v] : offsets[v + 1]]`."""

    rows: NDArray[np.int64]
    offsets: NDArray[np.int64]

    @classmethod
    def from_rows(cls, views: Sequence[Rows]) -> Views:
        """Concatenate one array of row indices per view."""
        offsets = np.cumsum([0, *map(len, views)])
        return cls(np.concatenate(views, dtype=np.int64), offsets)

    @property
    def sizes(self) -> NDArray[np.int64]:
        """The row count of each view."""
        return self.offsets[1:] - self.offsets[:-1]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Rows]:
        return iter(np.split(self.rows, self.offsets[1:-1]))
