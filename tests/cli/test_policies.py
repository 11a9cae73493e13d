import sys

import pytest

import jaxpaged as jp
from jaxpaged import method_text
from jaxpaged.cli import main
from jaxpaged.scores import H2O, CriticalKV, KeyDiff, KVzip, SnapKV
from tests.support import DATA

MINE = """
import dataclasses
import jaxpaged as jp

def score(tokens):
    return tokens.positions

policy = jp.TopTokens(8, score)

@dataclasses.dataclass(frozen=True)
class Mine(jp.Retention):
    interval: int = 16

    def update(self, state, pages):
        return pages.resident, state
"""


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("keep-all", jp.KeepAll()),
        ("KeepWindow(rewind=4)", jp.KeepWindow(4)),
        (" SinkWindow(4, 256) ", jp.SinkWindow(4, 256)),
        ("TopPages(8, 'key_norm')", jp.TopPages(8, "key_norm")),
        ("TopTokens(64, SnapKV)", jp.TopTokens(64, SnapKV())),
        ("jp.TopTokens([9, 8], jp.scores.H2O(4), 16)", jp.TopTokens([9, 8], H2O(4), 16)),
        ("TopTokens(9, KeyDiff(), rerotate=True)", jp.TopTokens(9, KeyDiff(), rerotate=True)),
        ('{"global":SinkWindow(4, 32)}', {"global": jp.SinkWindow(4, 32)}),
        (
            "Chain(Threshold(-4.0, KVzip), TopTokens([[None, 0.5], 9], CriticalKV(SnapKV)))",
            jp.Chain(
                jp.Threshold(-4, KVzip()), jp.TopTokens([[None, 0.5], 9], CriticalKV(SnapKV()))
            ),
        ),
        ("Quest(64)", jp.Quest(64)),
    ],
)
def test_a_built_in_policy_is_written_as_in_python(text, want):
    assert method_text.parse(text) == want


def test_a_user_s_own_comes_from_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "my_cache_idea.py").write_text(MINE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    policy = method_text.parse("my_cache_idea:policy")
    assert method_text.parse("TopTokens(8, my_cache_idea:score)") == policy
    assert method_text.parse("Transform(my_cache_idea:score, 8)") == jp.Transform(policy.score, 8)
    assert [method_text.parse(f"my_cache_idea:Mine{x}").interval for x in ("", "(32)")] == [16, 32]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("snap", "one of keep-window, keep-all, Chain, KeepAll"),
        ("TopTokens(8,", "is not a policy"),
        ("TopTokens(8)", "missing 1 required"),
        ("TopTokens(0, KeyDiff)", "budget must be at least 1"),
        ("TopTokens(4 * 2, KeyDiff)", "write numbers"),
        ("print('x')", "'print' is not module:name"),
        ("no_such_module:policy", "cannot import no_such_module:policy"),
    ],
)
def test_a_bad_policy_is_one_line(text, cause, capsys):
    with pytest.raises(SystemExit):
        main(["plan", str(DATA / "llama"), "--retention", text])
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


def test_plan_counts_what_a_policy_keeps(capsys):
    flags = ["--max-len", "2048", "--retention", "TopTokens(48, KeyDiff, interval=16)"]
    assert main(["plan", str(DATA / "llama"), "--chunk-size", "16", *flags]) == 0
    [pool] = [x for x in capsys.readouterr().out.splitlines() if x.startswith("global pool")]
    assert " 6 pages" in pool  # The budget, an interval, a part-filled page and a chunk.
