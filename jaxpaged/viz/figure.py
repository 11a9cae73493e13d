"""Draws a picture with matplotlib, which is imported only when it is needed."""

from typing import Any

from jaxpaged.viz.layout import OUTLINE, SHADE, Layout, lay_out
from jaxpaged.viz.picture import Picture

_PIXELS_PER_INCH, _POINTS_PER_INCH, _MARGIN = 96, 72, 8


def plot(picture: Picture | Layout, ax: Any = None) -> Any:
    """Fits the picture into ``ax``, or into a new figure of its own size. Returns the axes."""
    from matplotlib import collections, colors, patches, pyplot

    layout = picture if isinstance(picture, Layout) else lay_out(picture)
    width, height = layout.width + 2 * _MARGIN, layout.height + 2 * _MARGIN
    if ax is None:
        figure = pyplot.figure(figsize=(width / _PIXELS_PER_INCH, height / _PIXELS_PER_INCH))
        ax = figure.add_axes((0, 0, 1, 1))
    elif not isinstance(ax, pyplot.Axes):
        raise TypeError(f"ax must be one matplotlib Axes, not {type(ax).__name__}")
    ax.set(xlim=(-_MARGIN, width - _MARGIN), ylim=(height - _MARGIN, -_MARGIN), aspect="equal")
    ax.set_axis_off()
    # Fonts and lines are sized in points, so they have to be scaled to the axes by hand.
    points = min(ax.bbox.width / width, ax.bbox.height / height) * _POINTS_PER_INCH / ax.figure.dpi
    for fill, boxes in layout.boxes.items():
        shapes = collections.PatchCollection([patches.Rectangle(x[:2], *x[2:]) for x in boxes])
        edge = OUTLINE if fill == "none" else "none"
        shapes.set(facecolor=fill, edgecolor=edge, linewidth=points, linestyle=(0, (2, 2)))
        ax.add_collection(shapes, autolim=False)
    if layout.map:
        cells, (x, y, w, h) = layout.map
        ramp = colors.LinearSegmentedColormap.from_list("kept", [(SHADE, 0), (SHADE, 1)])
        ax.imshow(cells, ramp, vmin=0, vmax=1, extent=(x, x + w, y + h, y), origin="upper")
    for text in layout.texts:
        ax.text(
            text.x,
            text.y,
            text.text,
            size=text.size * points,
            horizontalalignment=text.align,
            weight="bold" if text.bold else "normal",
            color=text.color,
            family="monospace",
            parse_math=False,
            usetex=False,
        )
    return ax
