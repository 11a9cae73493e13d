"""Writes a checkpoint folder as a GGUF file, in the conventions of llama.cpp's converter.

    python -m experiments.tools.write_gguf FOLDER FILE [F32|F16|Q8_0|...]

It shares no code with the loader, which it tests. The format has no place for Gemma 3's
``query_pre_attn_scalar``, Qwen3-MoE's ``norm_topk_prob``, SmolLM3's layer lists or gpt-oss's
``swiglu_limit``. Qwen3.5's prediction layers are left out, as under ``--no-mtp``.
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
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
}
_ARCHITECTURES = {"mistral": "llama", "ministral3": "mistral3", "qwen3_moe": "qwen3moe"}
_ARCHITECTURES |= {"gpt_oss": "gpt-oss", "qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe"}
# The architectures that go through Llama's converter, and their usual pre-tokenizers.
_LLAMAS = {"llama": "llama-bpe", "mistral3": "tekken", "smollm3": "smaug-bpe"}
_PRE_TOKENIZERS = _LLAMAS | {"qwen35": "qwen35", "qwen35moe": "qwen35", "gpt-oss": "gpt-4o"}
_NOT_TEXT = re.compile(r"vision|visual|audio|multi_modal|\bmtp\.")
_ALWAYS_FLOAT32 = re.compile(r"ffn_gate_inp|ssm_conv1d|\.bias$")
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(.*)")
_UNLISTED = {  # In the package's table of names.
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.in_proj_qkv_z.weight": "attn_qkv_gate.weight",
    "linear_attn.in_proj_b_a.weight": "ssm_beta_alpha.weight",
}


def write_gguf(checkpoint_folder: str | Path, path: str | Path, quant: str = "F32") -> None:
    """Matrices are stored as ``quant`` if their rows are whole blocks, but for routers."""
    save(path, *convert(Path(checkpoint_folder)), quant)


def convert(folder: Path) -> tuple[Json, Tensors]:
    """The file's metadata, and its tensors in float32, but for experts that are in MXFP4."""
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
            is_mxfp4 = metadata["general.architecture"] == "gpt-oss" and "_exps." in name
            writer.add_tensor(name, values, raw_dtype=type(kind).MXFP4 if is_mxfp4 else kind)
        elif _ALWAYS_FLOAT32.search(name):
            writer.add_tensor(name, values)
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
        sizes["rope.scaling.yarn_truncate"] = rope.get("truncate")
    if name == "gpt-oss":
        sizes["expert_feed_forward_length"] = config["intermediate_size"]
        del sizes["rope.dimension_count"]
    if name.startswith("qwen35"):
        heads, fraction = config["linear_num_value_heads"], rope.get("partial_rotary_factor", 0.25)
        sizes["ssm.inner_size"] = heads * config["linear_value_head_dim"]
        sizes["rope.dimension_count"] = int(config["head_dim"] * fraction)
        sizes["rope.dimension_sections"] = [*rope.get("mrope_section", [11, 11, 10]), 0][:4]
        sizes["full_attention_interval"] = config.get("full_attention_interval", 4)
        if kinds := config.get("layer_types"):
            sizes["attention.recurrent_layers"] = [x == "linear_attention" for x in kinds]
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
    member = gguf.MODEL_ARCH[name.upper().replace("-", "_")]
    table = gguf.get_tensor_name_map(member, config["num_hidden_layers"])
    tensors = _text_tensors(folder)
    tensors = (
        _alternate_rows_apart(tensors) if name == "gpt-oss" else _by_projection(tensors, config)
    )
    if name.startswith("qwen35"):
        tensors = ((key, _as_in_qwen35(key, values, config)) for key, values in tensors)
    for key, values in _with_inputs_merged(tensors) if name == "qwen35" else tensors:
        if name in _LLAMAS and (".q_proj." in key or ".k_proj." in key):
            halves = values.reshape(-1, 2, config["head_dim"] // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if name == "gemma3" and key.endswith("norm.weight"):
            values = values + 1
        yield _tensor_name(table, key), values


def _text_tensors(folder: Path) -> Tensors:
    for shard in sorted(folder.glob("*.safetensors")):
        with safetensors.safe_open(shard, "numpy") as file:
            for key in file.keys():  # noqa: SIM118  (it is not a dict)
                if not _NOT_TEXT.search(key):
                    values = file.get_tensor(key)
                    values = values if values.dtype == np.uint8 else values.astype(np.float32)
                    yield key.replace("language_model.", ""), values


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


def _alternate_rows_apart(tensors: Tensors) -> Tensors:
    """Gives gpt-oss's experts a row for each output, and a tensor for each projection."""
    waiting: dict[str, np.ndarray] = {}
    for key, values in tensors:
        if not (match := re.fullmatch(r"(.*\.experts\.\w+_proj)_?(\w*)", key)):
            yield key, values
            continue
        stem, part = match.groups()
        if part in ("blocks", "scales"):
            waiting[key] = values
            if not waiting.keys() >= {f"{stem}_blocks", f"{stem}_scales"}:
                continue
            values = _mxfp4_rows(waiting.pop(f"{stem}_blocks"), waiting.pop(f"{stem}_scales"))
        elif not part:
            values = values.swapaxes(1, 2)
        names = [stem.replace("gate_up", x) for x in ("gate", "up")] if "gate" in stem else [stem]
        for first, name in enumerate(names):
            rows = np.ascontiguousarray(values[:, first :: len(names)])
            yield name + (".bias" if part == "bias" else ".weight"), rows


def _mxfp4_rows(pairs: np.ndarray, scales: np.ndarray) -> np.ndarray:
    blocks = np.empty((*scales.shape, 17), np.uint8)
    early, late = pairs[..., :8], pairs[..., 8:]
    blocks[..., 0] = scales
    blocks[..., 1::2] = early % 16 + late % 16 * 16
    blocks[..., 2::2] = early // 16 + late // 16 * 16
    return blocks.reshape(*scales.shape[:2], -1)


def _as_in_qwen35(key: str, values: np.ndarray, config: Json) -> np.ndarray:
    def tiled(x: np.ndarray) -> np.ndarray:
        key_heads = config["linear_num_key_heads"]
        groups = x.reshape(key_heads, config["linear_num_value_heads"] // key_heads, -1)
        return groups.swapaxes(0, 1).reshape(x.shape)

    match key.partition(".linear_attn.")[2].removesuffix(".weight"):
        case "in_proj_qkv" | "conv1d":
            keys = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
            return np.concatenate([values[:keys], tiled(values[keys:])]).reshape(len(values), -1)
        case "in_proj_z" | "in_proj_b" | "in_proj_a" | "dt_bias":
            return tiled(values)
        case "A_log":
            return -np.exp(tiled(values))
        case "out_proj":
            return np.ascontiguousarray(tiled(values.T).T)
        case "" if key.endswith("norm.weight"):
            return values + 1
    return values


def _with_inputs_merged(tensors: Tensors) -> Tensors:
    """A dense Qwen3.5's recurrent layers have their four input projections in two tensors."""
    waiting: dict[str, np.ndarray] = {}
    for key, values in tensors:
        stem, found, part = key.removesuffix(".weight").partition(".in_proj_")
        if not found:
            yield key, values
            continue
        waiting[stem + part] = values
        pair = ("qkv", "z") if part in ("qkv", "z") else ("b", "a")
        if all(stem + x in waiting for x in pair):
            merged = np.concatenate([waiting.pop(stem + x) for x in pair])
            yield f"{stem}.in_proj_{'_'.join(pair)}.weight", merged


def _tensor_name(table: gguf.TensorNameMap, key: str) -> str:
    for ending, stored in _UNLISTED.items():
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
        pre = "smollm" if "Digits" in splits else _PRE_TOKENIZERS.get(name, "qwen2")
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
