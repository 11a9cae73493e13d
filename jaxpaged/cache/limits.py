"""When a method acts, and how much room what it keeps can take."""

from typing import Any, Literal, NamedTuple

from jaxpaged import validate
from jaxpaged.cache.packing import most_room
from jaxpaged.cache.protocols import Compression, Step
from jaxpaged.cache.spec import KVSpec

UNBOUNDED = 2**30  # No sequence is longer, and sums with it stay within int32.


class Limits(NamedTuple):
    """Bounds on a sequence just after an edit was due, in tokens. Any may be ``UNBOUNDED``."""

    leaves_whole: int = 0  # One of up to this many is left as it is.
    most_kept: int = UNBOUNDED  # By any head.
    room: int = UNBOUNDED  # Its pages are no more than this many uncompressed tokens could span.


def limits_of(step: Step, spec: KVSpec, page_size: int, length: int | None = None) -> Limits:
    """Returns the limits for a sequence of that length, or of any. Raises if they do not suit."""
    if not isinstance(step, Compression):
        return Limits()
    given = step.kept_limits(spec, length)
    whole, most, mean = (UNBOUNDED if x is None else min(x, UNBOUNDED) for x in given)
    return Limits(whole, max(most, whole), max(most_room(spec, most, mean, page_size), whole))


def checked_interval(interval: Any) -> int | Literal["prompt"]:
    if isinstance(interval, str) and interval == "prompt":
        return "prompt"
    return validate.integer('interval, unless it is "prompt",', interval)


def period_of(step: Step) -> int | None:
    """Returns a method's interval in tokens, or None if it acts once, after the prompt."""
    return None if step.interval == "prompt" else validate.integer("interval", step.interval)
