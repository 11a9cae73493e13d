"""Times one peer, in the peers' own environment. Reads jobs and writes seconds, a line each."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

from experiments.timing import MODEL

Prompts = list[list[int]]
BATCH = 512
clock = time.perf_counter


def smollm2_gguf(folder: Path, quant: str, model: str = MODEL) -> Path:
    import huggingface_hub

    from experiments.tools.write_gguf import write_gguf

    files = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
    paths = [huggingface_hub.hf_hub_download(model, name) for name in files]
    write_gguf(Path(paths[0]).parent, path := folder / f"{Path(model).name}-{quant}.gguf", quant)
    return path


class Transformers:
    def __init__(self) -> None:
        import torch
        import transformers

        transformers.logging.disable_progress_bar()
        self.torch = torch
        self.model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        self.about = f"transformers {transformers.__version__} on torch {torch.__version__}"

    def prefill(self, prompts: Prompts) -> float:
        start = clock()
        return self._generate(prompts, 1)[-1] - start

    def decode(self, prompts: Prompts, steps: int) -> float:
        stamps = self._generate(prompts, steps + 1)
        return stamps[-1] - stamps[0]

    def fork(self, prompts: Prompts, steps: int, samples: int) -> float:
        start, sampling = clock(), {"do_sample": True, "temperature": 0.8, "top_k": 40}
        return self._generate(prompts, steps, num_return_sequences=samples, **sampling)[-1] - start

    def _generate(self, prompts: Prompts, count: int, **options: object) -> list[float]:
        """Returns the time at which each token's logits were ready."""
        stamps, tokens = [], self.torch.tensor(prompts)
        self.model.generate(
            tokens,
            attention_mask=self.torch.ones_like(tokens),
            min_new_tokens=count,
            max_new_tokens=count,
            logits_processor=[lambda _, scores: stamps.append(clock()) or scores],
            **options,
        )
        return stamps


class LlamaCpp:
    """Through its C interface, with its own defaults but for the sizes. It does not sample."""

    def __init__(self, quant_or_file: str) -> None:
        import llama_cpp

        self.api, self._contexts = llama_cpp, {}
        llama_cpp._logger.set_verbose(False)
        llama_cpp.llama_backend_init()
        features = llama_cpp.llama_print_system_info().decode()
        if os.uname().machine == "x86_64" and "AVX2 = 1" not in features:
            raise SystemExit(f"this llama.cpp has no AVX2, which would flatter us: {features}")
        self._path = Path(quant_or_file)
        self.about = f"llama-cpp-python {llama_cpp.__version__} on {self._path.name}, {features}"
        if self._path.suffix != ".gguf":
            self._folder = tempfile.TemporaryDirectory()
            self._path = smollm2_gguf(Path(self._folder.name), quant_or_file)
        defaults = llama_cpp.llama_model_default_params()
        self.model = llama_cpp.llama_model_load_from_file(bytes(self._path), defaults)
        self.batch = llama_cpp.llama_batch_init(BATCH, 0, 1)
        self._held: Prompts = []
        self._cache_types: list[str] = []

    def use_cache(self, keys: str, values: str) -> float:
        """Holds later jobs' K and V in these types, such as Q8_0, which need flash attention."""
        self._cache_types, self._held = [keys, values], []
        while self._contexts:
            self.api.llama_free(self._contexts.popitem()[1])
        return 0.0

    def prefill(self, prompts: Prompts) -> float:
        self._open(1, 1024, unified=False)
        start = clock()
        self._feed([(0, at, token) for at, token in enumerate(prompts[0])], every=False)
        return clock() - start

    def decode(self, prompts: Prompts, steps: int) -> float:
        """Each round goes back to the prompts' end, or computes them again if a state cannot."""
        length = len(prompts[0])
        if prompts != self._held or not self._rewind(length):
            self._open(len(prompts), -(-(length + steps) // 256) * 256 * len(prompts), False)
            for seq, prompt in enumerate(prompts):
                tokens = [(seq, at, token) for at, token in enumerate(prompt)]
                for first in range(0, length, BATCH):
                    self._feed(tokens[first : first + BATCH], every=False)
            self._held = prompts
        start = clock()
        self._steps(len(prompts), length, steps)
        return clock() - start

    def fork(self, prompts: Prompts, steps: int, samples: int) -> float:
        self._open(samples, 1024, unified=True)  # So that a copy shares its cells.
        start = clock()
        self._feed([(0, at, token) for at, token in enumerate(prompts[0])], every=False)
        for seq in range(1, samples):
            self.api.llama_memory_seq_cp(self.api.llama_get_memory(self.context), 0, seq, -1, -1)
        self._steps(samples, len(prompts[0]), steps - 1)
        return clock() - start

    def logits(self, prompt: list[int], to: str) -> float:
        """Writes the logits after each token, as a NumPy file."""
        import numpy as np

        self._open(1, 1024, unified=False)
        start = clock()
        tokens, parts = [(0, at, token) for at, token in enumerate(prompt)], []
        vocabulary = self.api.llama_vocab_n_tokens(self.api.llama_model_get_vocab(self.model))
        for first in range(0, len(prompt), BATCH):
            self._feed(batch := tokens[first : first + BATCH], every=True)
            logits = self.api.llama_get_logits(self.context)
            parts.append(np.ctypeslib.as_array(logits, (len(batch), vocabulary)).copy())
        np.save(to, np.concatenate(parts))
        return clock() - start

    def quantise(self, to: str, quant: str) -> float:
        """Writes the file that llama.cpp's own quantiser makes of this one."""
        start, params = clock(), self.api.llama_model_quantize_default_params()
        kind = "ALL" if quant == "F32" else "MOSTLY"
        params.ftype = getattr(self.api, f"LLAMA_FTYPE_{kind}_{quant}")
        params.allow_requantize = quant == "F32"
        if status := self.api.llama_model_quantize(bytes(self._path), to.encode(), params):
            raise RuntimeError(f"llama_model_quantize gave {status}")
        return clock() - start

    def _open(self, seqs: int, cells: int, unified: bool) -> None:
        if (key := (seqs, cells, unified)) not in self._contexts:
            params = self.api.llama_context_default_params()
            params.n_seq_max, params.n_ctx, params.kv_unified = key
            params.n_threads = params.n_threads_batch = len(os.sched_getaffinity(0))
            if self._cache_types:
                types = (getattr(self.api, f"GGML_TYPE_{x}") for x in self._cache_types)
                params.type_k, params.type_v = types
                # Flash attention would round float32 to 16 bits.
                flash = "DISABLED" if self._cache_types == ["F32", "F32"] else "ENABLED"
                params.flash_attn_type = getattr(self.api, f"LLAMA_FLASH_ATTN_TYPE_{flash}")
            self._contexts[key] = self.api.llama_init_from_model(self.model, params)
        self.context, self._held = self._contexts[key], []
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), False)

    def _rewind(self, length: int) -> bool:
        memory, seqs = self.api.llama_get_memory(self.context), range(len(self._held))
        return all(self.api.llama_memory_seq_rm(memory, seq, length, -1) for seq in seqs)

    def _steps(self, seqs: int, first: int, steps: int) -> None:
        for at in range(first, first + steps):
            self._feed([(seq, at, 1000 + at) for seq in range(seqs)], every=True)

    def _feed(self, tokens: list[tuple[int, int, int]], every: bool) -> None:
        batch = self.batch
        batch.n_tokens = len(tokens)
        for i, (seq, at, token) in enumerate(tokens):
            batch.token[i], batch.pos[i], batch.n_seq_id[i], batch.seq_id[i][0] = token, at, 1, seq
            batch.logits[i] = every or i == len(tokens) - 1
        if status := self.api.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        self.api.llama_synchronize(self.context)


def main() -> None:
    name = sys.argv[1]
    peer = Transformers() if name == "transformers" else LlamaCpp(name.removeprefix("llama.cpp "))
    print(peer.about, flush=True)
    for line in sys.stdin:
        kind, arguments = json.loads(line)
        print(getattr(peer, kind)(**arguments), flush=True)


if __name__ == "__main__":
    main()
