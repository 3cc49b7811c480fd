"""A cross-encoder, which reads a question beside a passage and scores how well they match."""

import json
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from vlm_demo.core.cgroups import usable_cores
from vlm_demo.core.errors import UnusableModelError, first_line

_MOST_TOKENS = 256
_THREADS = min(4, usable_cores())
_PATIENCE_S = 90  # a download that takes longer goes on, and serves later questions
_RETRY_AFTER_S = 600


class Reranker:
    """Loads once, on a thread of its own, and always runs on the CPU."""

    def __init__(self, fetch: Callable[[], Path]) -> None:
        self._fetch = fetch
        self._state = threading.Lock()
        self._in_use = threading.Lock()
        self._settled = threading.Event()
        self._started_at = -math.inf
        self._model: CrossEncoder | None = None
        self.problem = "It is still being downloaded."  # why it is not ready

    @property
    def ready(self) -> bool:
        return self._model is not None

    def start(self) -> None:
        with self._state:
            is_loading = math.isfinite(self._started_at) and not self._settled.is_set()
            if self.ready or is_loading or time.monotonic() - self._started_at < _RETRY_AFTER_S:
                return
            self._started_at = time.monotonic()
            self._settled.clear()
            threading.Thread(target=self._load, name="vlm-demo-reranker", daemon=True).start()

    def wait(self, seconds: float) -> bool:
        """Whether a search should go ahead now, with it or without."""
        self.start()
        return self._settled.wait(seconds) or time.monotonic() - self._started_at > _PATIENCE_S

    def scores(self, question: str, passages: Sequence[str]) -> list[float]:
        """A thread takes whole passages: BLAS's own threads crawl when a model shares the cores."""
        from threadpoolctl import threadpool_limits

        assert self._model is not None
        # Searches take turns, since one already keeps every core busy.
        with self._in_use, threadpool_limits(1, "blas"), ThreadPoolExecutor(_THREADS) as threads:
            return list(threads.map(partial(self._model.score, question), passages))

    def _load(self) -> None:
        try:
            self._model = CrossEncoder(self._fetch())
        except Exception as error:
            self.problem = f"{first_line(error)}."
        self._settled.set()


class CrossEncoder:
    """A BERT classifier in NumPy. Through torch and transformers it would take 700 MB more."""

    def __init__(self, folder: Path) -> None:
        from safetensors.numpy import load_file
        from tokenizers import Tokenizer

        self._config = json.loads((folder / "config.json").read_bytes())
        weights = load_file(folder / "model.safetensors")
        kind = (self._config.get("model_type"), self._config.get("hidden_act"))
        if kind != ("bert", "gelu") or "classifier.weight" not in weights:
            raise UnusableModelError(f"{folder} is not a BERT cross-encoder; name another.")
        self._weights = {
            name.removeprefix("bert."): tensor.astype(np.float32, copy=False)
            for name, tensor in weights.items()
        }
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(
            min(_MOST_TOKENS, self._config["max_position_embeddings"])
        )

    def score(self, question: str, passage: str) -> float:
        """Higher for a passage that is likelier to answer the question."""
        tokens = self._tokenizer.encode(question, passage)
        states = (  # tokens × width
            self._weights["embeddings.word_embeddings.weight"][tokens.ids]
            + self._weights["embeddings.token_type_embeddings.weight"][tokens.type_ids]
            + self._weights["embeddings.position_embeddings.weight"][: len(tokens.ids)]
        )
        states = self._norm("embeddings", states)
        layers = self._config["num_hidden_layers"]
        for layer in range(layers):
            wanted = states[:1] if layer == layers - 1 else states  # only the first token is scored
            states = self._layer(f"encoder.layer.{layer}", wanted, states)
        pooled = np.tanh(self._linear("pooler.dense", states))
        return float(self._linear("classifier", pooled)[0, -1])

    def _layer(self, name: str, states: np.ndarray, context: np.ndarray) -> np.ndarray:
        attended = self._attend(f"{name}.attention.self", states, context)
        states = states + self._linear(f"{name}.attention.output.dense", attended)
        states = self._norm(f"{name}.attention.output", states)
        inner = _gelu(self._linear(f"{name}.intermediate.dense", states))
        return self._norm(f"{name}.output", states + self._linear(f"{name}.output.dense", inner))

    def _attend(self, name: str, states: np.ndarray, context: np.ndarray) -> np.ndarray:
        heads = self._config["num_attention_heads"]
        query, key, value = (  # heads × tokens × head width
            self._linear(f"{name}.{part}", rows).reshape(len(rows), heads, -1).swapaxes(0, 1)
            for part, rows in (("query", states), ("key", context), ("value", context))
        )
        weights = (query / math.sqrt(query.shape[-1])) @ key.swapaxes(1, 2)
        weights -= weights.max(-1, keepdims=True)
        np.exp(weights, out=weights)
        mixed = weights @ value / weights.sum(-1, keepdims=True)
        return mixed.swapaxes(0, 1).reshape(states.shape)

    def _linear(self, name: str, states: np.ndarray) -> np.ndarray:
        return states @ self._weights[f"{name}.weight"].T + self._weights[f"{name}.bias"]

    def _norm(self, name: str, states: np.ndarray) -> np.ndarray:
        centred = states - states.mean(-1, keepdims=True)
        variance = np.square(centred).mean(-1, keepdims=True) + self._config["layer_norm_eps"]
        scale, shift = (self._weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return centred / np.sqrt(variance) * scale + shift


def _gelu(x: np.ndarray) -> np.ndarray:
    """The usual approximation, since NumPy has no error function."""
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)))
