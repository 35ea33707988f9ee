"""Sentence embeddings from a small ONNX model on the CPU. Requires the `embeddings` extra."""

from __future__ import annotations

import os
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

__all__ = ["Embedder", "Unavailable"]

Vectors = NDArray[np.float32]

# The quantized model is a quarter of the size, but its 8-bit results differ between processors.
_MODEL_FILES = ("onnx/model.onnx", "tokenizer.json")
_MAX_TOKENS = 256


class Unavailable(RuntimeError):
    """Raised when the embedding model cannot be loaded. Keyword recall works without it."""


class Embedder:
    """An embedding model, loaded from a directory or downloaded from the Hugging Face hub.

    Create it before a simulated run, which has no network. Text after 256 tokens is ignored.
    """

    def __init__(self, model: str | os.PathLike[str] = "Xenova/all-MiniLM-L6-v2") -> None:
        # Both libraries read these when they are first imported.
        os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        self.name = os.fspath(model)
        try:
            import onnxruntime  # type: ignore[import-untyped]
            from tokenizers import Tokenizer, Truncation

            weights, vocabulary = (_fetch_model_file(self.name, file) for file in _MODEL_FILES)
        except ImportError as error:
            raise Unavailable(
                f"The embeddings extra is not installed ({error}).\n"
                "Run this line in a notebook's cell, then restart the kernel:\n\n"
                '%pip install "huggingface-hub" "onnxruntime" "tokenizers>=1,<2"'
            ) from error
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # One sentence is too small to parallelize.
        try:
            self._session = onnxruntime.InferenceSession(weights, options, ["CPUExecutionProvider"])
            tokenizer = Tokenizer.from_file(vocabulary)
        except Exception as error:  # Neither library has a base class for its errors.
            raise Unavailable(
                f"The files of embedding model {self.name!r} could not be read: {error}"
            ) from error
        tokenizer.padding, tokenizer.truncation = None, Truncation(_MAX_TOKENS)
        self._tokenizer = tokenizer.compile()
        self._get_token_vectors = lru_cache(maxsize=512)(self._run_model)

    def embed(self, text: str) -> Vectors:
        """Return a unit vector for `text`. The dot product of two vectors is their cosine
        similarity.
        """
        return _normalize_vectors(self._get_token_vectors(text).mean(axis=0))

    def match(self, query: str, text: str) -> float:
        """Return the late-interaction score of `text` for `query`.

        The score is the mean, over the tokens of `query`, of the maximum similarity to a token of
        `text`.
        """
        query_vectors = _normalize_vectors(self._get_token_vectors(query))
        text_vectors = _normalize_vectors(self._get_token_vectors(text))
        similarities = query_vectors @ text_vectors.T
        return float(similarities.max(axis=1).mean())

    def _run_model(self, text: str) -> Vectors:
        """Return one vector per token of `text`."""
        token_ids = np.array([self._tokenizer.encode(text).ids], dtype=np.int64)
        tensors = {
            "input_ids": token_ids,
            "attention_mask": np.ones_like(token_ids),
            "token_type_ids": np.zeros_like(token_ids),
        }
        inputs = {node.name: tensors[node.name] for node in self._session.get_inputs()}
        return np.asarray(self._session.run(None, inputs)[0][0], dtype=np.float32)


def _normalize_vectors(vectors: Vectors) -> Vectors:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True), dtype=np.float32)


def _fetch_model_file(model: str, file: str) -> str:
    """Return the local path of `file` of `model`, downloading the file if it is not cached."""
    if Path(model).is_dir():
        if not Path(model, file).is_file():
            raise Unavailable(f"The model directory {model!r} must contain the file {file}.")
        return str(Path(model, file))
    import huggingface_hub as hub
    from huggingface_hub import constants

    # The hub's client has already read its environment variable if the caller imported it first.
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        cached_path = hub.try_to_load_from_cache(model, file)
        if isinstance(cached_path, str):
            return cached_path
        # Fail fast when offline: the download would retry and log for 23 seconds.
        hub.get_hf_file_metadata(hub.hf_hub_url(model, file))
        return str(hub.hf_hub_download(model, file))
    except Exception as error:  # Network, access, name and disk errors are handled alike.
        raise Unavailable(
            f"Embedding model {model!r} is not cached, and downloading {file} failed with "
            f"{type(error).__name__}. Check the model name and the network connection."
        ) from error
