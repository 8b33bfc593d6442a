"""Progress bars, drawn on standard error and only in a terminal or notebook."""

from collections.abc import Iterable, Iterator

from rich.console import Console
from rich.progress import track


def track_progress[T](items: Iterable[T], description: str, total: int) -> Iterator[T]:
    """Iterate over `items` with a progress bar, or without one if `description` is empty."""
    console = Console(stderr=True)
    if description and (console.is_terminal or console.is_jupyter):
        items = track(items, description, total=total, console=console, transient=True)
    return iter(items)
