"""The shapes of a cohort's bags, from file headers alone: quick enough to precede any long work."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import batched, chain

import pandas as pd

from bagshift.core.errors import InputError, raise_problems
from bagshift.core.progress import track_progress
from bagshift.data.bag import Bag
from bagshift.data.cohort import BagSource, Cohort
from bagshift.data.features import hdf5
from bagshift.data.features.files import BagFile, read_header
from bagshift.data.features.header import Header, find_feature_dim_conflicts
from bagshift.data.limits import check_bag_shape
from bagshift.parallel import choose_fork_count, map_in_forks

SLIDES_PER_BATCH = 32


def scan_headers(cohort: Cohort) -> pd.DataFrame:
    """Return each bag's `slide_id`, `n_patches`, `n_features` and `has_coords`.

    Raises:
        InputError: listing every problem that headers can show.
    """
    problems, headers = [], {}
    outcomes = iter_headers([cohort.sources[slide_id] for slide_id in cohort.ids])
    for slide_id, outcome in zip(cohort.ids, outcomes, strict=True):
        if isinstance(outcome, InputError):
            problems.append(str(outcome))
        else:
            headers[slide_id] = outcome
            hdf5.cache_layouts(outcome.layouts)
    feature_dims = {slide_id: header.n_features for slide_id, header in headers.items()}
    raise_problems(problems + find_feature_dim_conflicts(feature_dims))
    return pd.DataFrame(
        [(key, h.n_patches, h.n_features, h.has_coords) for key, h in headers.items()],
        columns=["slide_id", "n_patches", "n_features", "has_coords"],
    )


def iter_headers(sources: Sequence[BagSource]) -> Iterator[Header | InputError]:
    """Yield the header of each source, or the error that reading it raised."""

    def try_read_header(index: int) -> Header | InputError:
        try:
            return read_source_header(sources[index])
        except InputError as error:
            return error.copy_without_traceback()

    fork_count = choose_fork_count(sum(not isinstance(source, Bag) for source in sources))
    batches = batched(range(len(sources)), SLIDES_PER_BATCH, strict=False)
    outcomes = map_in_forks(lambda batch: list(map(try_read_header, batch)), batches, fork_count)
    return track_progress(chain.from_iterable(outcomes), "Checking files", len(sources))


def read_source_header(source: BagSource) -> Header:
    """Return the header of one bag. That of a patient's bag sums its slides'."""
    if isinstance(source, Bag):
        return Header("in memory", len(source), source.features.shape[1], source.coords is not None)
    if isinstance(source, BagFile):
        return read_header(source.path)
    headers = {str(slide.id): read_source_header(slide) for slide in source.slides}
    raise_problems(
        find_feature_dim_conflicts({key: header.n_features for key, header in headers.items()})
    )
    first = next(iter(headers.values()))
    patch_count = sum(header.n_patches for header in headers.values())
    check_bag_shape((patch_count, first.n_features), f"Patient {source.id!r}")
    return replace(
        first,
        n_patches=patch_count,
        has_coords=all(header.has_coords for header in headers.values()),
        layouts={key: layout for h in headers.values() for key, layout in h.layouts.items()},
    )
