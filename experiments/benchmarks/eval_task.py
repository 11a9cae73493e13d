"""A generated 5-shot multiple-choice task, timed on any of the harness's models.

As a program, in the peers' environment, it times the transformers backend and writes JSON.
"""

import argparse
import json
import random
import time
from importlib.metadata import version

import datasets
import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.api.task import ConfigurableTask

from experiments.timing import MODEL

CHOICES = 4
PEOPLE = ["Ada", "Ben", "Cleo", "Dev", "Elsa", "Femi", "Gus", "Hana"]
THINGS = ["red kettle", "old map", "brass key", "wool scarf", "paper kite", "glass jar"]
PLACES = ["under the stairs", "in the garden shed", "behind the piano", "on the top shelf"]
PLACES += ["beside the front door", "in a kitchen drawer", "at the railway station"]


def document(rng: random.Random) -> dict[str, object]:
    person, thing, places = rng.choice(PEOPLE), rng.choice(THINGS), rng.sample(PLACES, CHOICES)
    answer = rng.randrange(CHOICES)
    question = f"{person} left the {thing} {places[answer]}. Where is the {thing} now?"
    return {"question": question, "choices": [f"It is {x}." for x in places], "answer": answer}


def make_requests(questions: int) -> list[Instance]:
    """The default sampler draws other examples for each question, so they share no prefix."""
    rng, sizes = random.Random(0), {"train": 64, "test": questions}
    splits = {
        name: datasets.Dataset.from_list([document(rng) for _ in range(size)])
        for name, size in sizes.items()
    }
    task = ConfigurableTask(
        config={
            "task": "lost_things",
            "custom_dataset": lambda **_: splits,
            "test_split": "test",
            "fewshot_split": "train",
            "num_fewshot": 5,
            "output_type": "multiple_choice",
            "doc_to_text": "Question: {{question}}\nAnswer:",
            "doc_to_choice": "choices",
            "doc_to_target": "answer",
            "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
        }
    )
    task.set_fewshot_seed(1234)
    task.build_all_requests()
    return task.instances


def timed_scores(model: LM, requests: list[Instance]) -> tuple[float, list[list[float]]]:
    """The seconds, and a row of scores for each question."""
    start = time.perf_counter()
    answers = model.loglikelihood(requests, disable_tqdm=True)
    seconds = time.perf_counter() - start
    return seconds, np.reshape([score for score, _ in answers], (-1, CHOICES)).tolist()


def main() -> None:
    from lm_eval.models.huggingface import HFLM

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=int)
    parser.add_argument("batch_sizes", type=int, nargs="+")
    args = parser.parse_args()
    model = HFLM(MODEL, device="cpu", dtype="float32")
    requests, runs = make_requests(args.questions), {}
    for size in args.batch_sizes:
        model.batch_size_per_gpu = size
        model.loglikelihood(requests[:size], disable_tqdm=True)  # To warm up.
        runs[size] = timed_scores(model, requests)
    about = ", ".join(f"{x} {version(x)}" for x in ("lm_eval", "transformers", "torch"))
    print(json.dumps({"about": about, "runs": runs}))


if __name__ == "__main__":
    main()
