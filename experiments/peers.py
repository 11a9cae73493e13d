"""Times one peer, in the peers' own environment. Reads jobs and writes seconds, a line each."""

import json
import sys
import time

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Transformers:
    def __init__(self) -> None:
        import torch
        import transformers

        self.torch = torch
        self.model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        self.about = f"transformers {transformers.__version__}, torch {torch.__version__}"

    def run(self, kind: str, prompts: list[list[int]], steps: int, samples: int) -> float:
        stamps = []

        def stamp(_, scores):
            stamps.append(time.perf_counter())
            return scores

        tokens = self.torch.tensor(prompts)
        new = steps + (kind != "fork")
        start = time.perf_counter()
        self.model.generate(
            tokens,
            attention_mask=self.torch.ones_like(tokens),
            min_new_tokens=new,
            max_new_tokens=new,
            logits_processor=[stamp],
            num_return_sequences=samples,
            **({"do_sample": True, "temperature": 0.8, "top_k": 40} if kind == "fork" else {}),
        )
        return stamps[-1] - (stamps[0] if kind == "decode" else start)


def main() -> None:
    peer = Transformers()
    print(json.dumps(peer.about), flush=True)
    for line in sys.stdin:
        print(peer.run(**json.loads(line)), flush=True)


if __name__ == "__main__":
    main()
