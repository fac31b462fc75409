"""Finds the GGUF file behind a `local/` name, downloading it once.

A hub repo that has no GGUF file is converted, if it is a SmolLM model in safetensors form. Conversion has to
know the architecture and the tokenizer's rules, so it is not attempted for other families.
"""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import constants, hf_hub_download, list_repo_files, try_to_load_from_cache

from crewgraph.errors import ModelUnavailable

# SmolLM's own template drops tools. This is ChatML with tool calls in the form that llama.cpp parses.
TEMPLATE = (Path(__file__).parent / "chatml.jinja").read_text()


def gguf_file(source: str) -> Path:
    if (path := Path(source).expanduser()).is_file():
        return path
    owner, name, *inside = source.split("/")
    repo = f"{owner}/{name}"
    kept = Path(constants.HF_HOME, "crewgraph", f"{source.replace('/', '--').removesuffix('.gguf')}.gguf")
    if kept.is_file():
        return kept
    print(f"Getting {source} from Hugging Face. This happens once.", file=sys.stderr)
    kept.parent.mkdir(parents=True, exist_ok=True)
    partial = kept.with_suffix(f".{os.getpid()}.partial")
    try:
        if repo.startswith("HuggingFaceTB/SmolLM2") and not inside and "GGUF" not in name:
            _convert(repo, partial)
        else:
            os.link(Path(_fetch(repo, "/".join(inside) or _best_file(repo))).resolve(), partial)
        partial.replace(kept)
    except ModelUnavailable:
        raise
    except Exception as error:
        raise ModelUnavailable(f"cannot get the model {source}: {error}. Check its name and your connection.") from None
    finally:
        partial.unlink(missing_ok=True)
    return kept


def _fetch(repo: str, file: str) -> str:
    cached = try_to_load_from_cache(repo, file)
    return cached if isinstance(cached, str) else str(hf_hub_download(repo, file))


def _best_file(repo: str) -> str:
    files = [
        file for file in list_repo_files(repo) if file.endswith(".gguf") and "mmproj" not in file and "-of-" not in file
    ]
    if not files:
        raise ModelUnavailable(f"{repo} has no whole GGUF file. Name a GGUF repo, or local/OWNER/REPO/FILE.gguf.")
    return min(files, key=lambda file: ("q4_k_m" not in file.lower(), "q8_0" not in file.lower(), file))


def _convert(repo: str, target: Path) -> None:
    config, tokenizer = (
        json.loads(Path(_fetch(repo, name)).read_bytes()) for name in ("config.json", "tokenizer.json")
    )
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_name(repo)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _describe_model(writer, config)
    _describe_tokenizer(writer, config, tokenizer)
    _add_tensors(writer, config, _fetch(repo, "model.safetensors"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe_model(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    for add, key in (
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_rope_freq_base, "rope_theta"),
    ):
        add(config[key])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def _describe_tokenizer(writer: gguf.GGUFWriter, config: dict[str, Any], tokenizer: dict[str, Any]) -> None:
    by_id = {id: token for token, id in tokenizer["model"]["vocab"].items()}
    control = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    ids = range(len(by_id))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([by_id[id] for id in ids])
    writer.add_token_types([gguf.TokenType.CONTROL if id in control else gguf.TokenType.NORMAL for id in ids])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(TEMPLATE)


def _add_tensors(writer: gguf.GGUFWriter, config: dict[str, Any], path: str) -> None:
    """A safetensors file is a length, a JSON index and the raw tensors. NumPy has no bfloat16, but gguf reads it."""
    data = np.memmap(path, mode="r")
    body = 8 + int.from_bytes(data[:8].tobytes(), "little")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotary_heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    quantized = gguf.GGMLQuantizationType.Q8_0
    for name, entry in json.loads(data[8:body].tobytes()).items():
        if name == "__metadata__":
            continue
        start, end = entry["data_offsets"]
        raw = np.asarray(data[body + start : body + end])
        tensor = gguf.dequantize(raw, gguf.GGMLQuantizationType[entry["dtype"]]).reshape(entry["shape"])
        if heads := rotary_heads.get(name.split(".")[-2]):  # llama.cpp pairs neighbouring rows, not the two halves
            tensor = tensor.reshape(heads, 2, -1, tensor.shape[1]).transpose(0, 2, 1, 3).reshape(tensor.shape)
        target = names.get_name(name, try_suffixes=[".weight"])
        assert target is not None
        if tensor.ndim == 1:
            writer.add_tensor(target, tensor)
        else:
            writer.add_tensor(target, gguf.quantize(tensor, quantized), raw_dtype=quantized)
