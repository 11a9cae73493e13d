import pytest

from tests.lm_eval import local


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return local.write_checkpoint(tmp_path_factory.mktemp("checkpoint"))
