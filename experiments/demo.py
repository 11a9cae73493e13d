"""Answers a few prompts with SmolLM2, through the paged cache."""

import jaxpaged as jp

QUESTIONS = [
    "Explain why the sea is salty.",
    "Name three planets of the solar system.",
    "Write one line of Python that reverses a string.",
]


def main() -> None:
    llm = jp.LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
    print(f"Compiling for the {llm.backend} backend...", flush=True)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    results = llm.chat(chats, jp.SamplingParams(temperature=0, max_tokens=60))
    for question, result in zip(QUESTIONS, results, strict=True):
        print(f"\n> {question}\n{result.outputs[0].text}")
        print(f"[{result.num_cached_tokens} of {len(result.prompt_token_ids)} tokens were cached]")
    print(f"\n{llm.stats()}")


if __name__ == "__main__":
    main()
