"""The package imports its names when they are used."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxpaged as jp
from jaxpaged import methods

FIRST_USE = """
import gc, sys
import jaxpaged as jp
assert "LLM" in dir(jp) and not {"jax", "numpy"} & set(sys.modules)

import jax

names = {}
jax.jit(lambda: exec("from jaxpaged import *", names))()
assert names["LLM"] is jp.LLM and set(names) == {"__builtins__", *jp.__all__}
gc.collect()
# An array that some module made as it was imported would now be a dead tracer.
assert not [x for x in gc.get_objects() if issubclass(type(x), jax.core.Tracer)]
"""


def test_names_load_at_first_use_even_under_jit():
    subprocess.run([sys.executable, "-c", FIRST_USE], check=True)


def test_unknown_names_and_modules_are_errors():
    with pytest.raises(AttributeError, match="Missing"):
        jp.Missing  # noqa: B018
    with pytest.raises(ModuleNotFoundError):
        import jaxpaged.missing  # noqa: F401


def test_the_cache_and_the_engine_name_no_method():
    """An import contract keeps the methods' code out. This keeps their names out too."""
    names = re.compile(rf"\b({'|'.join([*methods.__all__, *jp.scores.__all__])})\b")
    package = Path(jp.__file__).parent
    files = [*package.glob("cache/**/*.py"), *package.glob("engine/**/*.py")]
    assert len(files) > 40
    assert {x.name: found for x in files if (found := names.findall(x.read_text()))} == {}
