"""Ctrl-C, sent by an import hook so that it lands at a known place."""

import signal
import subprocess
import sys

import pytest

import jaxpaged as jp
from jaxpaged.cli import main

HOOK = """
import runpy, signal, sys

class Interrupt:
    def find_spec(self, name, *_):
        if name == {module!r}:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                {reaction}

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupt())
sys.argv[1:] = ["--help"]
{start}
"""
SCRIPT = "from jaxpaged.cli import main; sys.exit(main())"
MODULE = "runpy.run_module('jaxpaged', run_name='__main__')"


@pytest.mark.parametrize(
    ("start", "module", "reaction"),
    [
        (SCRIPT, "jax", "raise"),
        (MODULE, "jax", "raise"),
        # What C extensions do with an exception that comes as they load.
        (SCRIPT, "numpy", "raise ImportError('initialization failed') from None"),
        (MODULE, "numpy", "pass"),
    ],
)
def test_during_the_imports(start, module, reaction):
    program = HOOK.format(start=start, module=module, reaction=reaction)
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (130, "", "jaxpaged: interrupted\n")


@pytest.fixture
def handler(request):
    before = signal.signal(signal.SIGINT, request.param)
    yield request.param
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("disguise", [ImportError, ValueError])
@pytest.mark.parametrize(
    ("handler", "expected"),
    [(signal.default_int_handler, (130, "jaxpaged: interrupted\n")), (signal.SIG_IGN, (0, ""))],
    indirect=["handler"],
)
def test_later_as_another_error(monkeypatch, capsys, disguise, handler, expected):
    def doctor():
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise disguise("initialization failed") from None
        return True

    monkeypatch.setattr(jp, "doctor", doctor)
    assert (main(["doctor"]), capsys.readouterr().err) == expected
    assert signal.getsignal(signal.SIGINT) is handler
