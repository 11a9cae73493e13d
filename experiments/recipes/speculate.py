"""Speculative decoding by prompt look-up: guess by copying, check in one step, and rewind."""

import argparse

import jaxpaged as jp

PROMPT = """def area(width, height):
    if width < 0 or height < 0:
        raise ValueError("the sides must not be negative")
    return width * height


def perimeter(width, height):
"""


def look_up(tokens: list[int], count: int, longest: int = 3) -> list[int]:
    """Up to `count` tokens that followed the text's ending when it last occurred."""
    for size in range(longest, 0, -1):
        for end in range(len(tokens) - 1, size - 1, -1):
            if tokens[end - size : end] == tokens[-size:]:
                return tokens[end : end + count]
    return []


def speculate(
    llm: jp.LLM, prompt: list[int], max_tokens: int, guesses: int = 8
) -> tuple[list[int], int]:
    """The greedy reply, past any end token, and the steps that it took, the prompt's being one."""
    with llm.context(prompt) as context:
        tokens, steps = [*prompt, int(context.logits.argmax())], 1
        while (left := len(prompt) + max_tokens - len(tokens)) > 0:
            # The newest token is not in the cache yet, so it goes in with the draft.
            draft = look_up(tokens, min(guesses, left - 1))
            picks = context.extend([tokens[-1], *draft], all_logits=True).argmax(axis=1).tolist()
            right = next((i for i, guess in enumerate(draft) if guess != picks[i]), len(draft))
            tokens += picks[: right + 1]
            context.rewind(len(tokens) - 1)
            steps += 1
    return tokens[len(prompt) :][:max_tokens], steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--max-tokens", type=int, default=48)
    parser.add_argument("--guesses", type=int, default=8)
    args = parser.parse_args()

    # A sliding window keeps enough pages that no rewind has to recompute.
    retention = jp.KeepWindow(rewind=args.guesses + 1)
    llm = jp.LLM(args.model, retention=retention, max_seqs=1, chunk_size=32)
    reply, steps = speculate(llm, llm.encode(args.prompt), args.max_tokens, args.guesses)
    print(f"{llm.tokenizer.decode(reply)}\n\n{len(reply)} tokens in {steps} steps")


if __name__ == "__main__":
    main()
