"""Writes penalties.npz. It needs torch and transformers: python tests/data/make_penalties.py"""

from pathlib import Path

import numpy as np
import torch
import transformers

VOCAB, END_TOKENS, MIN_TOKENS, PENALTY = 64, [1, 9], 4, 1.7
BIAS = {3: 2.5, 5: -4.0, 9: 6.0, 40: -np.inf, 63: 0.25}

random = np.random.default_rng(0)
prompt, reply = [3, 5, 5, 20, 9, 33, 0], [7, 3, 7, 63, 12, 7, 50]
logits = (random.normal(size=(len(reply) + 1, VOCAB)) * 2).astype(np.float32)
processors = {
    "bias": transformers.SequenceBiasLogitsProcessor({(k,): v for k, v in BIAS.items()}),
    "repetition": transformers.RepetitionPenaltyLogitsProcessor(PENALTY),
    "min_tokens": transformers.MinNewTokensLengthLogitsProcessor(
        len(prompt), MIN_TOKENS, END_TOKENS
    ),
}
processors["all"] = transformers.LogitsProcessorList(processors.values())


def at_each_step(processor):
    return np.concatenate(
        [
            processor(torch.tensor([prompt + reply[:step]]), torch.tensor(row[None])).numpy()
            for step, row in enumerate(logits)
        ]
    )


np.savez_compressed(
    Path(__file__).with_name("penalties.npz"),
    logits=logits,
    prompt=prompt,
    reply=reply,
    **{name: at_each_step(processor) for name, processor in processors.items()},
)
