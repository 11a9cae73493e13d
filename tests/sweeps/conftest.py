import pytest

import jaxpaged as jp
from tests.server import checkpoint
from tests.support import assert_no_page_lost
from tests.sweeps.helpers import SIZES


@pytest.fixture(scope="session")
def byte_model(tmp_path_factory):
    return str(checkpoint.write(tmp_path_factory.mktemp("bytes")))


@pytest.fixture(scope="session")
def byte_llm(byte_model):
    return jp.LLM(byte_model, **SIZES)


@pytest.fixture
def llm(byte_llm):
    yield byte_llm
    assert_no_page_lost(byte_llm)


@pytest.fixture
def tokenizer(byte_llm):
    return byte_llm.tokenizer
