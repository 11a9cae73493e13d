"""Draws a picture as SVG, for a notebook."""

import base64
import html
import struct
import zlib

import numpy as np

from jaxpaged.viz.layout import OUTLINE, SHADE, Box, Layout, Text, lay_out
from jaxpaged.viz.picture import Picture


def to_svg(picture: Picture | Layout) -> str:
    """Returns inline SVG with no background, script or style sheet, in the page's text colour."""
    layout = picture if isinstance(picture, Layout) else lay_out(picture)
    shapes = [_path(fill, boxes) for fill, boxes in layout.boxes.items()]
    if layout.map:
        shapes.append(_image(*layout.map))
    width, height = round(layout.width), round(layout.height)
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" style="max-width:100%;height:auto" role="img" '
        f'aria-label="{layout.title}" fill="currentColor" font-family="monospace" '
        # These classes keep MathJax from reading a prompt's dollar signs.
        'class="tex2jax_ignore mathjax_ignore">'
        f"{''.join(shapes)}{''.join(map(_text, layout.texts))}</svg>"
    )


def _path(fill: str, boxes: list[Box]) -> str:
    """Returns all the boxes of one fill as one element, which keeps a large picture small."""
    steps = "".join(f"M{x:.4g} {y:g}h{w:.4g}v{h:g}h-{w:.4g}z" for x, y, w, h in boxes)
    outline = f' stroke="{OUTLINE}" stroke-dasharray="2 2"' if fill == "none" else ""
    return f'<path fill="{fill}"{outline} d="{steps}"/>'


def _image(cells: np.ndarray, box: Box) -> str:
    x, y, width, height = box
    png = base64.b64encode(_png(cells)).decode()
    return (
        f'<image x="{x:g}" y="{y:g}" width="{width:g}" height="{height:g}" '
        'preserveAspectRatio="none" style="image-rendering:pixelated" '
        f'href="data:image/png;base64,{png}"/>'
    )


def _png(opacity: np.ndarray) -> bytes:
    """Encodes a PNG of one colour at 16 opacities. No imaging library is a dependency."""
    pixels = np.pad(np.ceil(15 * opacity).astype(np.uint8), ((0, 0), (1, 0)))  # 0: no row filter.
    chunks = [
        b"IHDR" + struct.pack(">II5B", *opacity.shape[::-1], 8, 3, 0, 0, 0),
        b"PLTE" + bytes.fromhex(SHADE[1:]) * 16,
        b"tRNS" + bytes(range(0, 256, 17)),
        b"IDAT" + zlib.compress(pixels.tobytes()),
        b"IEND",
    ]
    framed = (struct.pack(f">I{len(x)}sI", len(x) - 4, x, zlib.crc32(x)) for x in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def _text(text: Text) -> str:
    attributes = f'x="{text.x:.4g}" y="{text.y:g}" font-size="{text.size}"'
    if text.align == "center":
        attributes += ' text-anchor="middle"'
    if text.bold:
        attributes += ' font-weight="bold"'
    if text.color:
        attributes += f' fill="{text.color}"'
    return f"<text {attributes}>{html.escape(text.text)}</text>"
