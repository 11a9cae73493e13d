"""Writes llama-cpp.npz, once it has checked ``write_gguf`` against llama.cpp's own converter.

    python -m tests.data.make_llama_cpp LLAMA_CPP_SOURCE_FOLDER

It needs llama-cpp-python, torch and transformers.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

DATA = Path(__file__).parent
NAMES = "qwen3.5", "qwen3.5-moe", "gpt-oss"
POSITIONS = [0, 3, 40, 99]


def convert_with_llama_cpp(folder: Path, path: Path, mtp: bool = False, **options: bool) -> None:
    """In float32, and with no tokenizer, as the tiny checkpoints have none."""
    import gguf
    from conversion import get_model_class

    def set_vocab(self) -> None:
        self.gguf_writer.add_tokenizer_model("none")
        self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])

    base = get_model_class(json.loads((folder / "config.json").read_text())["architectures"][0])
    changes = {"model_arch": base.model_arch, "set_vocab": set_vocab, "no_mtp": not mtp}
    converter = type(base.__name__, (base,), changes)
    converter(folder, gguf.LlamaFileType.ALL_F32, path, **options).write()


def assert_same_file(ours: Path, theirs: Path) -> None:
    import gguf

    files = [gguf.GGUFReader(x) for x in (ours, theirs)]
    keys = [
        {k: x.contents() for k, x in file.fields.items() if not k.startswith(("general.", "GGUF."))}
        for file in files
    ]
    assert keys[0] == keys[1], [k for k in keys[0] | keys[1] if keys[0].get(k) != keys[1].get(k)]
    found, wanted = ({x.name: x.data for x in file.tensors} for file in files)
    assert found.keys() == wanted.keys(), found.keys() ^ wanted.keys()
    for name, x in wanted.items():
        rtol = 3e-7 if name.endswith("ssm_a") else 0  # NumPy and torch round exp differently.
        np.testing.assert_allclose(found[name], x, rtol=rtol, strict=True, err_msg=name)


def llama_cpp_logits(path: Path, tokens: list[int]) -> np.ndarray:
    from experiments.benchmarks.peers import LlamaCpp

    peer = LlamaCpp(str(path))
    peer.use_cache("F32", "F32")
    peer.logits(tokens, str(to := path.with_suffix(".npy")))
    return np.load(to)


def main(source: str) -> None:
    sys.path[:0] = [source, f"{source}/gguf-py"]  # The converter needs its own gguf package.
    from experiments.tools.write_gguf import write_gguf

    logits = {}
    for name in NAMES:
        with tempfile.TemporaryDirectory() as folder:
            write_gguf(DATA / name, ours := Path(folder, "ours.gguf"))
            convert_with_llama_cpp(DATA / name, theirs := Path(folder, "theirs.gguf"))
            assert_same_file(ours, theirs)
            tokens = np.load(DATA / name / "golden.npz")["tokens"].tolist()
            logits[name] = llama_cpp_logits(ours, tokens)[POSITIONS]
    np.savez(DATA / "llama-cpp.npz", positions=POSITIONS, **logits)


if __name__ == "__main__":
    main(*sys.argv[1:])
