import gc

import pytest

from tests.support import assert_no_page_lost, engine


@pytest.fixture
def llm():
    llm = engine()
    yield llm
    gc.collect()  # Tracebacks hold on to contexts.
    assert_no_page_lost(llm)
