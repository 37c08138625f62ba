"""A figure that shows itself in a notebook."""

import io

from matplotlib.figure import Figure

SHOWN_DOTS_PER_INCH = 100


class ShownFigure(Figure):
    """IPython draws a plain figure only once pyplot has been used, and pyplot would keep every one alive."""

    def _repr_png_(self) -> bytes:
        self.savefig(file := io.BytesIO(), format="png", dpi=SHOWN_DOTS_PER_INCH)
        return file.getvalue()
