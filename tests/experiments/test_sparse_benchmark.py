"""This benchmark calls the cache's own functions, so it must follow them when they change."""

import re

import pytest

from experiments.benchmarks.sparse import race
from tests.kernels.backends import BACKEND


@pytest.mark.slow
def test_it_reports_a_ratio(capsys):
    race(sequences=1, tokens=64, pages=2, backend=BACKEND)
    assert re.match(r"1 x 64 tokens, dense \d+ µs, sparse .*: \d+\.\d+x", capsys.readouterr().out)
