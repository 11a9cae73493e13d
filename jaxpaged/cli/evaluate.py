"""Runs tasks of EleutherAI's lm-evaluation-harness."""

import difflib
import json
import math
import os
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from jaxpaged import validate
from jaxpaged.cli import flags, interrupts, output_file
from jaxpaged.errors import needs_extra
from jaxpaged.records import writing

# Each of these is the keyword of that name in the harness's `simple_evaluate`.
_HARNESS: flags.Flags = {
    "num_fewshot": {"type": int, "help": "The examples before each question."},
    "limit": {"type": float, "help": "The documents of each task, or below 1 a share of them."},
    "apply_chat_template": {"action": "store_true", "help": "Asks as a conversation."},
    "fewshot_as_multiturn": {"action": BooleanOptionalAction, "help": "A turn for each example."},
    "system_instruction": {"help": "A text that goes first."},
    "gen_kwargs": {"help": "Changes to generation, such as temperature=0.7,do_sample=True."},
    "confirm_run_unsafe_code": {"action": "store_true", "help": "Lets a task run generated code."},
}
# Each of these is a keyword of `JaxPagedLM`.
_MODEL: flags.Flags = {
    "add_bos_token": {
        "action": BooleanOptionalAction,
        "help": "Starts each text with a BOS. By default, the tokenizer decides.",
    },
    "chat_template_kwargs": flags.CHAT["chat_template_kwargs"],
}
_SEEDS = ("random_seed", "numpy_random_seed", "fewshot_random_seed")


def configure(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--tasks", required=True, help="Names or patterns, with commas between.")
    add("--include-path", type=Path, help="A folder with tasks of your own.")
    add("--output", type=Path, help="Writes the results and settings here, as JSON.")
    add("--overwrite", action="store_true", help="Replaces an earlier --output.")
    add("--metadata", type=flags.json_object, default={}, help="A JSON object for the tasks.")
    add("--log-samples", action="store_true", help="Adds each answer to --output.")
    add("--seed", type=int, help="Seeds the choice of examples, and sampling.")
    flags.add(parser, "harness", _HARNESS | _MODEL)
    flags.add_engine(parser)


def run(arguments: Namespace) -> None:
    _check_flags(arguments)
    path, remedy = arguments.output, "replace it with --overwrite"
    with writing.locked(path, not arguments.overwrite, remedy) if path else nullcontext():
        _evaluate(arguments)


def _evaluate(arguments: Namespace) -> None:
    with needs_extra("eval"), interrupts.exit_at_once():
        from lm_eval import simple_evaluate, utils

        from jaxpaged.lm_eval import JaxPagedLM, check_rolling

    # The harness's own command does this too, since some tasks size their data by the tokenizer.
    metadata = {"pretrained": arguments.model, **flags.given(arguments, ["revision"])}
    if "max_len" in arguments:
        metadata["max_length"] = arguments.max_len
    metadata |= arguments.metadata
    manager, names = _find_tasks(arguments.tasks, arguments.include_path, metadata)
    loaded = [_load_task(manager, name) for name in names]
    llm = flags.load(arguments)
    tasks: list[Any] = []
    for each in loaded:
        tasks += [*each["groups"].values()][:1] or each["tasks"].values()  # One group holds all.
        for name, task in each["tasks"].items():  # Refuse now, and not after other tasks have run.
            if task.get_config("output_type") == "loglikelihood_rolling":
                check_rolling(llm, f"the perplexity task {name}")
    seeds = {} if arguments.seed is None else dict.fromkeys(_SEEDS, arguments.seed)
    results = simple_evaluate(
        model=JaxPagedLM(llm, **flags.given(arguments, [*_MODEL, "progress"])),
        tasks=tasks,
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
            with writing.replacing(arguments.output, writing.ELSEWHERE) as file:
                file.write(f"{text}\n".encode())
    finally:
        print(utils.make_table(results))
        if results.get("groups"):
            print(utils.make_table(results, "groups"))


def _check_flags(arguments: Namespace) -> None:
    if arguments.include_path and not arguments.include_path.is_dir():
        raise ValueError(f"--include-path {arguments.include_path} must be a folder of tasks")
    if "chat_template_kwargs" in arguments and "apply_chat_template" not in arguments:
        raise ValueError("--chat-template-kwargs are for the template: give --apply-chat-template")
    if not 0 < getattr(arguments, "limit", 1) < math.inf:
        raise ValueError("--limit must be a number of documents, or a share between 0 and 1")
    validate.integer("--num-fewshot", getattr(arguments, "num_fewshot", 0), least=0)
    validate.integer("--seed", arguments.seed or 0, 0, 2**32 - 1)
    if path := arguments.output:
        output_file.check_path(path)
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise ValueError(f"--output {path} must be an ordinary file that you may write")
    elif arguments.log_samples or arguments.overwrite:
        raise ValueError("--log-samples and --overwrite are for the JSON: give --output too")


def _find_tasks(text: str, folder: Path | None, metadata: dict[str, Any]) -> tuple[Any, list[str]]:
    """Returns the harness's index of tasks, and the names in it that were asked for."""
    from lm_eval.tasks import TaskManager

    if not (patterns := text.replace(",", " ").split()):
        raise ValueError("--tasks is empty: name one, such as hellaswag")
    manager = TaskManager(include_path=folder, include_defaults=False, metadata=metadata)
    if not set(patterns) <= set(manager.all_subtasks):  # Its own tasks are slow to list.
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
