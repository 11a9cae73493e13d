"""Runs tasks of EleutherAI's lm-evaluation-harness."""

import argparse
import contextlib
import difflib
import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxpaged import validate
from jaxpaged.cli import destination, extras, flags, interrupts, output

# Each is the harness's keyword of that name. One that is not given keeps the harness's default.
_HARNESS: dict[str, dict[str, Any]] = {
    "num_fewshot": {"type": int, "help": "examples before each question"},
    "limit": {"type": float, "help": "documents of each task, or below 1 a share of them"},
    "apply_chat_template": {"action": "store_true", "help": "ask as a conversation"},
    "fewshot_as_multiturn": {
        "action": argparse.BooleanOptionalAction,
        "help": "in a conversation, a turn for each example, as by default",
    },
    "system_instruction": {"help": "a text that goes first"},
    "gen_kwargs": {"help": "changes to generation, such as temperature=0.7,do_sample=True"},
    "confirm_run_unsafe_code": {"action": "store_true", "help": "let a task run what is generated"},
}
_SEEDS = ("random_seed", "numpy_random_seed", "fewshot_random_seed")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tasks", required=True, help="names or patterns, with commas between")
    parser.add_argument("--include-path", type=Path, help="a folder with tasks of your own")
    parser.add_argument("--output", type=Path, help="write the results and settings here, as JSON")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier --output")
    parser.add_argument(
        "--metadata",
        type=flags.json_object,
        default={},
        help='for the tasks, such as {"max_seq_lengths": [4096]}',
    )
    parser.add_argument("--log-samples", action="store_true", help="add each answer to --output")
    parser.add_argument("--seed", type=int, help="for the choice of examples, and for sampling")
    parser.add_argument(
        "--add-bos-token",
        action=argparse.BooleanOptionalAction,
        default=argparse.SUPPRESS,
        help="by default, as the tokenizer does",
    )
    for name, options in _HARNESS.items():
        parser.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, **options)
    flags.add(parser, "conversations", ["chat_template_kwargs"])
    flags.add_engine(parser)


def run(arguments: argparse.Namespace) -> None:
    _check_flags(arguments)
    with destination.claim(path) if (path := arguments.output) else contextlib.nullcontext():
        if path and not arguments.overwrite:
            destination.check_empty(path, can_resume=False)
        _evaluate(arguments)


def _evaluate(arguments: argparse.Namespace) -> None:
    with extras.needing("eval"), interrupts.exiting_at_once():
        from lm_eval import simple_evaluate, utils

        from jaxpaged.lm_eval import JaxPagedLM, check_rolling

    # As the harness's command gives its tasks: some size their data by the model's tokenizer.
    metadata = {"pretrained": arguments.model, **flags.given(arguments, ["revision"])}
    if "max_len" in arguments:
        metadata["max_length"] = arguments.max_len
    metadata |= arguments.metadata
    manager, names = _find_tasks(arguments.tasks, arguments.include_path, metadata)
    loaded = [_load_task(manager, name) for name in names]
    llm = flags.load(arguments)
    for each in loaded:  # Now, and not after the other tasks have run.
        for name, task in each["tasks"].items():
            if task.get_config("output_type") == "loglikelihood_rolling":
                check_rolling(llm, f"the perplexity task {name}")
    seeds = {} if arguments.seed is None else dict.fromkeys(_SEEDS, arguments.seed)
    results = simple_evaluate(
        model=JaxPagedLM(
            llm, **flags.given(arguments, ["chat_template_kwargs", "progress", "add_bos_token"])
        ),
        # The first group holds all the rest.
        tasks=[
            x for each in loaded for x in [*each["groups"].values()][:1] or each["tasks"].values()
        ],
        task_manager=manager,
        log_samples=arguments.log_samples,
        **seeds,
        **flags.given(arguments, _HARNESS),
    )
    results["config"] |= flags.given(arguments, _HARNESS)  # The harness records only some.
    results["config"]["metadata"] = metadata
    try:
        if arguments.output:
            text = json.dumps(results, indent=2, default=utils.handle_non_serializable)
            _replace(arguments.output, text + "\n")
    finally:
        print(utils.make_table(results))
        if results.get("groups"):
            print(utils.make_table(results, "groups"))


def _check_flags(arguments: argparse.Namespace) -> None:
    if arguments.include_path and not arguments.include_path.is_dir():
        raise ValueError(f"--include-path {arguments.include_path} must be a folder of tasks")
    if "chat_template_kwargs" in arguments and "apply_chat_template" not in arguments:
        raise ValueError("--chat-template-kwargs are for the template: give --apply-chat-template")
    if not 0 < getattr(arguments, "limit", 1) < math.inf:
        raise ValueError("--limit must be a number of documents, or a share between 0 and 1")
    validate.integer("--num-fewshot", getattr(arguments, "num_fewshot", 0), least=0)
    validate.integer("--seed", arguments.seed or 0, 0, 2**32 - 1)
    if path := arguments.output:
        output.check_path(path, None)
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise ValueError(f"--output {path} must be an ordinary file that you may write")
        with _beside(path):
            pass
    elif arguments.log_samples or arguments.overwrite:
        raise ValueError("--log-samples and --overwrite are for the JSON: give --output too")


def _find_tasks(text: str, folder: Path | None, metadata: dict[str, Any]) -> tuple[Any, list[str]]:
    """The harness's index of tasks, and the names in it that were asked for."""
    from lm_eval.tasks import TaskManager

    if not (patterns := text.replace(",", " ").split()):
        raise ValueError("--tasks is empty: name one, such as hellaswag")
    manager = TaskManager(include_path=folder, include_defaults=False, metadata=metadata)
    if not set(patterns) <= set(manager.all_subtasks):  # Its own are thousands of files to read.
        manager = TaskManager(include_path=folder, metadata=metadata)
    for pattern in patterns:
        if not manager.match_tasks([pattern]):
            close = difflib.get_close_matches(pattern, manager.all_tasks)
            hint = f"try {', '.join(close)}" if close else "see `lm-eval ls tasks`"
            raise ValueError(
                f"no task is named {pattern!r:.80}: {hint}, or give --include-path a folder "
                "that has its YAML file"
            )
    return manager, manager.match_tasks(patterns)


def _load_task(manager: Any, name: str) -> Any:
    try:
        return manager.load([name])
    except Exception as error:  # A task is a program, and may fail in any way.
        raise ValueError(f"cannot load the task {name}: {type(error).__name__}: {error}") from None


def _replace(path: Path, text: str) -> None:
    """In one step, so that a failure leaves an earlier file whole."""
    with _beside(path) as copy:
        with copy.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, copy)
        copy.replace(path.resolve())


@contextlib.contextmanager
def _beside(path: Path) -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(dir=path.resolve().parent, prefix=".") as folder:
            yield Path(folder, path.name)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}. Choose another --output") from None
