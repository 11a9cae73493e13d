import pytest

from jaxpaged.cli import flags, main, make_parser
from tests.support import LETTERS, SMOLLM, cases, fresh, with_letters

# The same shapes as `support.engine`, so nothing new compiles.
SIZES = ["--num-pages", '{"sliding": 12, "global": 24}', "--max-seqs", "4"]
SIZES += ["--max-contexts", "16", "--chunk-size", "32"]


@pytest.fixture
def folder(tmp_path):
    return with_letters(tmp_path)


@pytest.mark.parametrize(("more", "tokens"), [(["--raw"], [0, 5, 6]), ([], [0, 5, 6, 11])])
def test_generate_prints_the_reply(folder, capsys, more, tokens):
    for _ in range(3):
        tokens = [*tokens, int(fresh(tokens)[-1].argmax())]
    options = ["--model", str(folder), "--temperature", "0", "--max-tokens", "3", *SIZES, *more]
    assert main(["generate", LETTERS[3] + LETTERS[4], *options]) == 0
    assert capsys.readouterr().out == "".join(LETTERS[x - 2] for x in tokens[-3:]) + "\n"


def test_each_flag_has_the_help_and_the_type_of_its_field():
    assert all(
        options["help"].endswith(".") for options in (flags.SAMPLING | flags.ENGINE).values()
    )
    words = "--top-p 0.5 --seed 3 --stop a --stop b --json-schema {} --stop-token-ids 4,5"
    words += ' --logit-bias {"13":-5} --ignore-eos --no-skip-special-tokens'
    arguments = make_parser().parse_args(["generate", "Hi", *words.split()])
    assert flags.given(arguments, flags.SAMPLING) == {
        "top_p": 0.5,
        "seed": 3,
        "stop": ["a", "b"],
        "json_schema": "{}",
        "stop_token_ids": [4, 5],
        "logit_bias": {13: -5},
        "ignore_eos": True,
        "skip_special_tokens": False,
    }


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("arguments", "damage", "message"),
    [
        (["a", "--tools", "[1]"], None, "not a list of function schemas"),
        ([""], None, "prompt is empty"),
        (["a", "--temperature", "nan"], None, "must be finite and at least 0, not nan"),
        (["a", "--temperature", "-1"], None, "must be finite and at least 0, not -1"),
        ([LETTERS[0] * 50, "--max-len", "20"], None, "max_len is 20"),
        ([LETTERS[0] * 500], None, "the pool has 24"),
        (["a"], truncate, "model.safetensors"),
        (["a"], lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors"),
        (["a"], lambda folder: (folder / "config.json").write_text('{"model_type": "t5"}'), "t5"),
    ],
)
def test_bad_input_is_one_line_and_a_failing_status(folder, capsys, arguments, damage, message):
    if damage:
        damage(folder)
    assert main(["generate", *arguments, "--model", str(folder), *SIZES]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


@pytest.mark.slow
@pytest.mark.hub
def test_the_command_answers_with_a_real_model(capsys):
    case = cases("smollm2-135m-instruct")[0]
    options = ["--model", SMOLLM, "--temperature", "0", "--max-tokens", "32"]
    options += ["--max-seqs", "4", "--chunk-size", "32", "--num-pages", "256"]
    assert main(["generate", case["messages"][0]["content"], *options]) == 0
    assert capsys.readouterr().out == case["greedy_text"] + "\n"
