import signal

import pytest

from tests.support import assert_no_page_lost, engine


@pytest.fixture
def llm():
    llm = engine()
    yield llm
    assert_no_page_lost(llm)


@pytest.fixture
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)
