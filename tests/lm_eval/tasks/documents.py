"""The documents of the tasks beside this file. Nothing is downloaded."""

import datasets

ANIMALS = ["the hen", "an otter", "a toad", "the seal"]
PLACES = ["in the barn", "near a river", "under stones", "at sea"]
STORY = "The otter swam to the mill, ate an eel and slept in the reeds. "
QUESTIONS = [
    {"question": f"Where is {x}?", "choices": PLACES, "answer": i, "place": PLACES[i]}
    for i, x in enumerate(ANIMALS)
]
PAIRS = [
    ("The hen is", " in the barn"),
    ("The hen is ", "in the barn"),  # The space moves to the continuation.
    ("The otter is t", "here now"),  # A token spans the seam.
    ("the hen", "dl}"),  # What the tiny Llama would say.
    ("", "No context"),
    ("", "<bos>Its own BOS"),
    ("<bos>The toad", " hid"),
    (STORY * 4, "It woke."),  # Truncated.
]
DOCUMENTS = {
    "questions": QUESTIONS,
    "pairs": [{"context": a, "continuation": b} for a, b in PAIRS],
    "texts": [{"text": x} for x in (STORY, STORY * 6, "A")],
    "prompts": [{"text": x} for x in (*ANIMALS, *PLACES, "<bos>a toad", STORY * 4)],
}


def load(name, **_):
    return {"test": datasets.Dataset.from_list(DOCUMENTS[name])}
