"""Draws a picture with matplotlib, which is imported only when it is needed."""

from typing import Any

from jaxpaged.viz.layout import FILLS, OUTLINE, SHADE, Layout, lay_out
from jaxpaged.viz.picture import Picture

_PIXELS_PER_INCH, _POINTS_PER_INCH, _MARGIN = 96, 72, 8


def plot(picture: Picture | Layout, ax: Any = None) -> Any:
    """Fits the picture into ``ax``, or into a new figure of its own size. Returns the axes."""
    layout = picture if isinstance(picture, Layout) else lay_out(picture)
    ax, points = _axes_with_words(layout, ax)
    from matplotlib import collections, colors, patches

    def add(boxes: list[Any], **style: Any) -> None:
        rectangles = [patches.Rectangle((x, y), w, h) for _, x, y, w, h in boxes]
        ax.add_collection(collections.PatchCollection(rectangles, **style), autolim=False)

    for kind, boxes in layout.boxes_by_kind().items():
        add(
            boxes,
            gid=kind.name.lower(),
            facecolor=FILLS.get(kind, "none"),
            edgecolor="none" if kind in FILLS else OUTLINE,
            linewidth=points,
            linestyle=(0, (2, 2)),
        )
    ramp = colors.LinearSegmentedColormap.from_list("kept", [(SHADE, 0), (SHADE, 1)])
    for cells, x, y, w, h in layout.maps:
        ax.imshow(cells, ramp, vmin=0, vmax=1, extent=(x, x + w, y + h, y), origin="upper")
    if layout.marks:
        add(layout.marks, facecolor=ramp([float(mark.opacity) for mark in layout.marks]))
    return ax


def _axes_with_words(layout: Layout, ax: Any) -> tuple[Any, float]:
    """Draws the words on axes whose unit is a pixel. Returns those, and the points in a pixel."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plot needs matplotlib: pip install matplotlib") from error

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
    return ax, points
