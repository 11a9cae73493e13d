"""Reads the harness's ``model_args``, as its transformers and vLLM backends spell them."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from jaxpaged import EngineConfig

_LM_KEYWORDS = ("add_bos_token", "prefix_token_id", "think_end_token", "chat_template_kwargs")
_RENAMED = {
    "max_length": "max_len",
    "max_model_len": "max_len",
    "max_num_seqs": "max_seqs",
    "peft": "adapter",
    "torch_dtype": "dtype",
    "chat_template_args": "chat_template_kwargs",
}
# They say how another engine is to run, and change no result. The harness itself seeds our draws.
_IGNORED = {
    *("batch_size", "max_batch_size", "device", "device_map", "parallelize", "logits_cache"),
    *("trust_remote_code", "use_fast_tokenizer", "truncation", "attn_implementation"),
    *("low_cpu_mem_usage", "gpu_memory_utilization", "enforce_eager", "softmax_dtype"),
    *("cache_dir", "data_parallel_size", "seed"),
}
# At these values they leave the choice to the engine.
_UNSET: dict[str, list[Any]] = {
    "dtype": ["auto"],
    "backend": ["default", "causal"],
    "subfolder": [""],
    "tensor_parallel_size": [1],
    **{name: [False] for name in ("load_in_8bit", "load_in_4bit", "autogptq", "gptqmodel")},
}
_DTYPES = {"half": "float16", "float": "float32"}


def read_arguments(given: Mapping[str, Any]) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """Returns the model, the keywords of ``LLM``, and the keywords of ``JaxPagedLM``."""
    options: dict[str, Any] = {}
    for spelling, value in given.items():
        name = _RENAMED.get(spelling, spelling)
        if value is None or name in _IGNORED or value in _UNSET.get(name, ()):
            continue
        if options.setdefault(name, value) != value:
            raise ValueError(f"model_args give {name} twice, as {options[name]!r} and {value!r}")
    if (model := options.pop("pretrained", None)) is None:
        raise ValueError("model_args must name the model, as in pretrained=owner/repo")
    if isinstance(dtype := options.get("dtype"), str):
        options["dtype"] = _DTYPES.get(dtype := dtype.removeprefix("torch."), dtype)
    if (file := options.pop("gguf_file", None)) is not None:
        model = f"{model}/{file}"
    if options.get("revision") == "main" and os.path.exists(model):  # The harness's own default.
        del options["revision"]
    if (thinks := options.pop("enable_thinking", None)) is not None:
        variables = options.get("chat_template_kwargs", {})
        options["chat_template_kwargs"] = {**variables, "enable_thinking": thinks}
    wrapper = {name: options.pop(name) for name in _LM_KEYWORDS if name in options}
    known = {field.name for field in dataclasses.fields(EngineConfig)}
    if unknown := sorted(options.keys() - known):
        others = {"pretrained", "gguf_file", "enable_thinking", *_LM_KEYWORDS, *_RENAMED}
        raise ValueError(
            f"jaxpaged cannot take {', '.join(unknown)} in model_args: "
            f"it takes {', '.join(sorted(known | others))}"
        )
    return model, options, wrapper
