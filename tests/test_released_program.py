import json

import jax
import pytest

from tests import released_program
from tests.support import DATA


def test_a_program_sees_what_it_saw_in_the_first_release(tmp_path):
    want = json.loads((DATA / "first-release-program.json").read_text())
    got = released_program.run(tmp_path)
    assert got.keys() == want.keys()
    for name in want:
        assert jax.tree.structure(got[name]) == jax.tree.structure(want[name]), name
        leaves = jax.tree.leaves(want[name])
        assert jax.tree.leaves(got[name]) == pytest.approx(leaves, abs=1e-3), name
