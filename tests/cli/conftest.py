import pytest

from jaxpaged.cli import flags
from tests.support import with_letters


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(with_letters(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def shared_engines():
    """Builds each engine once, however many of a module's commands ask for it."""
    engines = {}

    def load(arguments, load=flags.load, **defaults):
        key = repr([arguments.model, defaults | flags.given(arguments, flags.ENGINE)])
        return engines.get(key) or engines.setdefault(key, load(arguments, **defaults))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flags, "load", load)
        yield
