"""A policy that will not do what it says is named in one warning."""

import dataclasses

import jax
import pytest

import jaxpaged as jp
from jaxpaged.cache import config
from tests.support import engine, tiny

pytestmark = pytest.mark.filterwarnings("error")


@dataclasses.dataclass(frozen=True)
class Recent(jp.Retention):
    tokens: int
    interval: int | None = None

    def init(self):
        return {"updates": 0}

    def update(self, state, pages):
        return pages.ends > pages.length - self.tokens, {"updates": state["updates"] + 1}


class Attended(jp.Retention):
    interval = None

    def update(self, state, pages):
        return pages.attention > 0.1, state


def create(name, retention):
    spec = tiny(name).kv_spec
    return jp.PagedKV.create(spec, num_pages=8, max_seqs=2, max_len=4096, retention=retention)


@pytest.mark.parametrize(
    ("name", "retention", "message"),
    [
        ("llama", {"sliding": jp.SinkWindow(4, 32)}, "does nothing.*no sliding layers"),
        ("llama", Recent(3000), "Recent has interval=None"),
        ("llama", Attended(), "Attended has interval=None"),
        ("gemma4-dense", {"sliding": Recent(8)}, "Recent has interval=None"),
        ("gemma4-dense", Recent(8), "Recent has interval=None"),
    ],
)
def test_a_policy_that_does_nothing_warns_once_at_the_users_line(name, retention, message):
    with pytest.warns(UserWarning, match=message) as caught:
        create(name, retention)
    assert [x.filename for x in caught] == [__file__]


@pytest.mark.parametrize(
    "retention",
    [None, jp.KeepAll(), {"sliding": Recent(23)}, Recent(8, interval=16), jp.SinkWindow(4, 32)],
)
def test_a_policy_that_is_obeyed_is_silent(retention):
    create("gemma4-dense", retention)  # A warning is an error in this file.


def test_a_cache_that_is_created_under_jit_warns_too():
    tiny("llama")
    with pytest.warns(UserWarning, match="interval=None"):
        jax.eval_shape(lambda: create("llama", Recent(8)))


def test_an_llm_warns_once_and_makes_its_pools_again_unchecked(monkeypatch):
    with pytest.warns(UserWarning, match="interval=None") as caught:
        llm = engine(retention=Recent(8))
    assert [x.filename for x in caught] == [engine.__code__.co_filename]
    monkeypatch.delattr(config, "is_overruled")
    llm.sleep()
    llm.wake()
    assert llm.stats().total_pages == {"sliding": 12, "global": 24}
