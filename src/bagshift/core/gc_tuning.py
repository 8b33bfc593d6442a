"""Garbage collector tuning. Torch creates so many objects that a full collection is slow."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

GC_THRESHOLD = 100_000


@contextmanager
def raise_gc_threshold() -> Iterator[None]:
    """Collect less often within the block, and not at exit. This saves a command about 1 s."""
    previous_thresholds = gc.get_threshold()
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(_skip_last_collection)
    try:
        yield
    finally:
        gc.set_threshold(*previous_thresholds)


def _skip_last_collection() -> None:
    # Triton, which torch imports for training, would report every frozen object as a leak.
    if "triton" not in sys.modules:
        gc.freeze()


@contextmanager
def freeze_existing_objects() -> Iterator[None]:
    """Exclude existing objects from collections within the block, and collect at its end."""
    gc.freeze()
    try:
        yield
    finally:
        gc.collect()
        gc.unfreeze()
