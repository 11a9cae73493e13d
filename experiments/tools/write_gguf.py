"""Writes a checkpoint folder as a GGUF file, in the conventions of llama.cpp's converter.

    python -m experiments.tools.write_gguf FOLDER FILE [F32|F16|Q8_0|...]

It shares no code with the loader, which it tests. The format has no place for Gemma 3's
``query_pre_attn_scalar``, Qwen3-MoE's ``norm_topk_prob`` or SmolLM3's layer lists.
"""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np
import safetensors

Json = dict[str, Any]
Tensors = Iterable[tuple[str, np.ndarray]]

_KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "intermediate_size": "feed_forward_length",
    "vocab_size": "vocab_size",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "sliding_window": "attention.sliding_window",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
    "num_experts": "expert_count",
    "num_local_experts": "expert_count",
    "top_k_experts": "expert_used_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}
_ARCHITECTURES = {"mistral": "llama", "ministral3": "mistral3", "qwen3_moe": "qwen3moe"}
# The architectures that go through Llama's converter, and their usual pre-tokenizers.
_LLAMAS = {"llama": "llama-bpe", "mistral3": "tekken", "smollm3": "smaug-bpe"}
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(.*)")
_SCALES = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}


def write_gguf(checkpoint_folder: str | Path, path: str | Path, quant: str = "F32") -> None:
    """Matrices, embeddings included, are stored as ``quant`` where their rows are whole blocks."""
    save(path, *convert(Path(checkpoint_folder)), quant)


def convert(folder: Path) -> tuple[Json, Tensors]:
    """The file's metadata, and its tensors in float32."""
    published = folder / "config.published.json"
    outer = _json(published if published.exists() else folder / "config.json")
    config = outer | outer.get("text_config", {})
    name = _ARCHITECTURES.get(config["model_type"], config["model_type"].split("_")[0])
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    metadata = {f"{name}.{key}": value for key, value in _sizes(name, config).items()}
    metadata |= {"general.architecture": name, **_tokenizer(folder, name, config["vocab_size"])}
    return metadata, _tensors(folder, name, config)


def save(path: str | Path, metadata: Json, tensors: Tensors, quant: str, **options: Any) -> None:
    """``options`` are those of ``gguf.GGUFWriter``. An array of bytes is already quantised."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    kind = gguf.GGMLQuantizationType[quant]
    for name, values in tensors:
        if values.dtype == np.uint8:
            writer.add_tensor(name, values, raw_dtype=kind)
        elif values.ndim > 1 and values.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0] == 0:
            writer.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _json(path: Path) -> Json:
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def _rope(config: Json, kind: str = "full_attention") -> Json:
    older = {"rope_theta": config.get("rope_theta", 1e4), **(config.get("rope_scaling") or {})}
    rope = config.get("rope_parameters", older)
    return rope.get(kind, rope)


def _sizes(name: str, config: Json) -> Json:
    sizes = {key: config[setting] for setting, key in _KEYS.items() if setting in config}
    widths = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    sizes |= dict.fromkeys(widths, config.get("global_head_dim", config["head_dim"]))
    rope = _rope(config)
    sizes["rope.freq_base"] = float(rope["rope_theta"])
    if (kind := rope.get("rope_type", rope.get("type"))) in ("linear", "yarn"):
        sizes["rope.scaling.type"] = kind
        sizes["rope.scaling.factor"] = float(rope["factor"])
        sizes["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
        for key in rope.keys() & {"beta_fast", "beta_slow"}:
            sizes[f"rope.scaling.yarn_{key}"] = float(rope[key])
    if name == "mistral3":
        sizes["rope.scaling.yarn_log_multiplier"] = float(rope["mscale_all_dim"])
        sizes["attention.temperature_scale"] = float(rope["llama_4_scaling_beta"])
    if name.startswith("gemma"):
        slides = [kind == "sliding_attention" for kind in config["layer_types"]]
        pattern = slides if name == "gemma4" else slides.index(False) + 1
        sizes["attention.sliding_window_pattern"] = pattern
        sizes["rope.freq_base_swa"] = float(_rope(config, "sliding_attention")["rope_theta"])
    if name == "gemma4":
        sizes |= {f"{key}_swa": config["head_dim"] for key in widths}
        if heads := config.get("num_global_key_value_heads"):
            local = config["num_key_value_heads"]
            sizes["attention.head_count_kv"] = [local if x else heads for x in slides]
        if config.get("use_double_wide_mlp"):
            width, shared = config["intermediate_size"], config["num_kv_shared_layers"]
            sizes["feed_forward_length"] = [width] * (len(slides) - shared) + [2 * width] * shared
    return sizes


def _rope_divisors(config: Json) -> np.ndarray | None:
    rope = _rope(config)
    if rope.get("rope_type") == "proportional":
        pairs = config["global_head_dim"] // 2
        return np.where(np.arange(pairs) < int(pairs * rope["partial_rotary_factor"]), 1, 1e30)
    if rope.get("rope_type") == "llama3":
        pairs = config["head_dim"] // 2
        wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(pairs) / pairs)
        turns = rope["original_max_position_embeddings"] / wavelengths
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        return 1 / (kept + (1 - kept) / rope["factor"])
    return None


def _tensors(folder: Path, name: str, config: Json) -> Iterator[tuple[str, np.ndarray]]:
    if (divisors := _rope_divisors(config)) is not None:
        yield "rope_freqs.weight", divisors.astype(np.float32)
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH[name.upper()], config["num_hidden_layers"])
    for key, values in _by_projection(_text_tensors(folder), config):
        if name in _LLAMAS and (".q_proj." in key or ".k_proj." in key):
            halves = values.reshape(-1, 2, config["head_dim"] // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if name == "gemma3" and key.endswith("norm.weight"):
            values = values + 1
        yield _tensor_name(table, key.replace("language_model.", "")), values


def _text_tensors(folder: Path) -> Tensors:
    for shard in sorted(folder.glob("*.safetensors")):
        with safetensors.safe_open(shard, "numpy") as file:
            for key in file.keys():  # noqa: SIM118  (it is not a dict)
                if not any(part in key for part in ("vision", "audio", "multi_modal")):
                    yield key, file.get_tensor(key).astype(np.float32)


def _by_projection(tensors: Tensors, config: Json) -> Tensors:
    """Qwen's experts become one tensor for each of the three projections, however they come."""
    waiting: dict[str, dict[int, np.ndarray]] = {}
    for key, values in tensors:
        if match := _ONE_EXPERT.fullmatch(key):
            experts = waiting.setdefault(stack := f"{match[1]}.{match[3]}", {})
            experts[int(match[2])] = values
            if len(experts) == config.get("num_local_experts", config.get("num_experts")):
                yield stack, np.stack([experts.pop(index) for index in sorted(experts)])
        elif key.endswith("mlp.experts.gate_up_proj"):
            for part, half in zip(("gate", "up"), np.split(values, 2, axis=1), strict=True):
                yield key.replace("gate_up", part), np.ascontiguousarray(half)
        else:
            yield key, values


def _tensor_name(table: gguf.TensorNameMap, key: str) -> str:
    for ending, stored in _SCALES.items():
        if key.endswith(ending):
            return f"blk.{key.split('.')[2]}.{stored}"
    key = key if key.endswith((".weight", ".bias")) else f"{key}.weight"
    if not (name := table.get_name(key, try_suffixes=(".weight", ".bias"))):
        raise ValueError(f"a GGUF file of this architecture has no place for {key}")
    return name


def _tokenizer(folder: Path, name: str, size: int) -> Json:
    definition, config = _json(folder / "tokenizer.json"), _json(folder / "tokenizer_config.json")
    if not definition:
        return {"tokenizer.ggml.model": "none"}
    model, added = definition["model"], definition["added_tokens"]
    ids = model["vocab"] | {x["content"]: x["id"] for x in added}
    tokens, types = [f"[PAD{i}]" for i in range(size)], [gguf.TokenType.UNUSED] * size
    for token, index in ids.items():
        is_byte = model.get("byte_fallback") and token.startswith("<0x")
        tokens[index] = token
        types[index] = gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL
    for x in added:
        types[x["id"]] = gguf.TokenType.CONTROL if x["special"] else gguf.TokenType.USER_DEFINED
    keys = {
        "tokens": tokens,
        "token_type": list(map(int, types)),
        "merges": [x if isinstance(x, str) else " ".join(x) for x in model["merges"]],
        "add_bos_token": "SpecialToken" in json.dumps(definition.get("post_processor")),
        "bos_token_id": ids.get(config.get("bos_token")),
        "eos_token_id": ids.get(config.get("eos_token")),
    }
    if not model.get("byte_fallback"):
        splits = json.dumps(definition["pre_tokenizer"])
        pre = "smollm" if "Digits" in splits else _LLAMAS.get(name, "qwen2")
        keys |= {"model": "gpt2", "pre": pre}
    elif name == "gemma4":
        keys |= {"model": "gemma4", "add_space_prefix": False}
    else:  # SentencePiece numbers its pieces from the best score down.
        keys |= {"model": "llama", "merges": None, "scores": [-float(i) for i in range(size)]}
        keys["add_space_prefix"] = name == "llama"
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return metadata | {"tokenizer.chat_template": config.get("chat_template")}


if __name__ == "__main__":
    if len(sys.argv) > 2 and Path(sys.argv[2]).exists():
        sys.exit(f"{sys.argv[2]} exists: delete it, or choose another name")
    write_gguf(*sys.argv[1:])
