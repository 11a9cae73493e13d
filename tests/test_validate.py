"""The checks of single values."""

import functools

import numpy as np
import pytest

from jaxpaged import validate
from jaxpaged.models.settings import Settings

DEEP = functools.reduce(lambda inner, _: [inner], range(100_000), [])
REFUSED = [
    (validate.integer, True, (), TypeError, "an integer, not True"),
    (validate.integer, DEEP, (), TypeError, "an integer"),
    (validate.integer, 5, (1, 4), ValueError, "at most 4, not 5"),
    (validate.number, "1", (), TypeError, "a number, not '1'"),
    (validate.number, float("nan"), (), ValueError, "finite"),
    (validate.number, 10**400, (), ValueError, "finite"),
    (validate.positive, 0, (), ValueError, "from 1e-30"),
    (validate.flag, 1, (), TypeError, "true or false, not 1"),
    (validate.text, b"a" * 1000, (), TypeError, "text"),
    (validate.choice, ["a"], ({"a": 1, "b": 2},), ValueError, "one of a, b"),
    (validate.sequence, "ab", (), TypeError, "a list, not 'ab'"),
    (validate.sequence, [1], (2,), ValueError, "a list of 2 values, not of 1"),
]


@pytest.mark.parametrize(
    ("check", "value", "limits", "error", "cause"), REFUSED, ids=[row[-1] for row in REFUSED]
)
def test_a_bad_value_is_named_alike_in_a_call_and_in_a_file(check, value, limits, error, cause):
    with pytest.raises(error, match=f"^rope.x must be {cause}") as in_call:
        check("rope.x", value, *limits)
    with pytest.raises(ValueError) as in_file:
        Settings({"rope": {"x": value}}).section("rope").get("x", None, check, *limits)
    assert str(in_file.value) == str(in_call.value)
    assert len(str(in_call.value)) < 160


def test_values_come_back_in_their_plain_form():
    found = validate.integer("x", np.int8(3)), validate.number("x", 2), validate.sequence("x", (1,))
    assert [(type(x), x) for x in found] == [(int, 3), (float, 2.0), (list, [1])]
