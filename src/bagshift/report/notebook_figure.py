"""A figure that notebooks display. A separate module, so that matplotlib loads lazily."""

import io

from matplotlib.figure import Figure


class NotebookFigure(Figure):
    """A figure that a notebook displays even if pyplot has not been imported."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png", dpi=120)
        return buffer.getvalue()
