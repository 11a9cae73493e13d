"""Draws a picture for a notebook."""

import html

from jaxpaged.viz.layout import FILLS, OUTLINE, Box, Text, lay_out
from jaxpaged.viz.picture import Kind, Picture


def to_svg(picture: Picture) -> str:
    """Inline SVG with no background, script or style sheet. Its words take the page's colour."""
    layout = lay_out(picture)
    width, height = round(layout.width), round(layout.height)
    paths = [_path(kind, [box for box in layout.boxes if box.kind is kind]) for kind in Kind]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" style="max-width:100%;height:auto" role="img" '
        'aria-label="Pages by sequence and group" fill="currentColor" font-family="monospace" '
        # These classes keep MathJax from reading a prompt's dollar signs.
        'class="tex2jax_ignore mathjax_ignore">'
        f"{''.join(paths)}{''.join(map(_text, layout.texts))}</svg>"
    )


def _path(kind: Kind, boxes: list[Box]) -> str:
    """All the boxes of a kind as one element, which keeps a large picture small."""
    steps = "".join(f"M{x:.4g} {y:g}h{w:.4g}v{h:g}h-{w:.4g}z" for _, x, y, w, h in boxes)
    dashed = f'fill="none" stroke="{OUTLINE}" stroke-dasharray="2 2"'
    paint = f'fill="{FILLS[kind]}"' if kind in FILLS else dashed
    return f'<path class="{kind.name.lower()}" {paint} d="{steps}"/>'


def _text(text: Text) -> str:
    attributes = f'x="{text.x:.4g}" y="{text.y:g}" font-size="{text.size}"'
    if text.align == "center":
        attributes += ' text-anchor="middle"'
    if text.bold:
        attributes += ' font-weight="bold"'
    if text.color:
        attributes += f' fill="{text.color}"'
    return f"<text {attributes}>{html.escape(text.text)}</text>"
