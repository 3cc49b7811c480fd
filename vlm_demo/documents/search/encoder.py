"""BERT and its kin on the CPU, in 8 bits, through onnxruntime.

Through torch and transformers one would take seconds to start, and 700 MB more.
"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from vlm_demo.core.errors import UnusableModelError

if TYPE_CHECKING:
    from tokenizers import Encoding

_PIECES = "sentencepiece.bpe.model"
_FIRST_POSITION = {"bert": 0, "roberta": 2, "xlm-roberta": 2}
_LARGEST_WEIGHT = 63  # any more overflows on processors without VNNI
_GRAPH = """
<ir_version: 9, opset_import: ["" : 17, "com.microsoft" : 1]>
encoder (float[1, tokens, width] x0, int64[1] rows) => (float[1, wanted, width] x{layers})
<int64[1] start = {{0}}, int64[1] axis = {{1}}>
{{ {body} }}
"""
# `{asked}` is the layer's input, or in the last layer only the rows that are wanted of it.
_LAYER = """
q{n} = com.microsoft.DynamicQuantizeMatMul({asked}, {query})
k{n} = com.microsoft.DynamicQuantizeMatMul(x{n}, {key})
v{n} = com.microsoft.DynamicQuantizeMatMul(x{n}, {value})
a{n} = com.microsoft.MultiHeadAttention<num_heads = {heads}>(q{n}, k{n}, v{n})
m{n} = com.microsoft.DynamicQuantizeMatMul(a{n}, {mix})
y{n} = com.microsoft.SkipLayerNormalization<epsilon = {epsilon:e}>(m{n}, {asked}, {mix_norm})
u{n} = com.microsoft.DynamicQuantizeMatMul(y{n}, {up})
g{n} = com.microsoft.Gelu(u{n})
d{n} = com.microsoft.DynamicQuantizeMatMul(g{n}, {down})
x{next} = com.microsoft.SkipLayerNormalization<epsilon = {epsilon:e}>(d{n}, y{n}, {down_norm})
"""
_PRODUCTS = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "mix": "attention.output.dense",
    "up": "intermediate.dense",
    "down": "output.dense",
}
_NORMS = {"mix_norm": "attention.output.LayerNorm", "down_norm": "output.LayerNorm"}


class Encoder:
    """Thread-safe. A call reads one text on one core, so no result depends on another text."""

    def __init__(self, folder: Path, most_tokens: int = 512, *, quick: bool = False) -> None:
        """One that is `quick` to load, by a second and 250 MB, may have only `first_state`."""
        import onnx  # noqa: F401 - it teaches NumPy bfloat16
        from safetensors import safe_open
        from sentencepiece import SentencePieceProcessor
        from tokenizers import Tokenizer

        self._config = config = json.loads((folder / "config.json").read_bytes())
        if config.get("model_type") not in _FIRST_POSITION or config.get("hidden_act") != "gelu":
            raise UnusableModelError(f"{folder} is not a BERT or RoBERTa model; name another.")
        self._file = safe_open(folder / "model.safetensors", "numpy")
        stored = self._file.keys()
        self.names = {name.removeprefix("bert.").removeprefix("roberta."): name for name in stored}
        # Most of a multilingual model is this table, so its rows stay on disk until asked for.
        self._words = self._file.get_slice(self.names["embeddings.word_embeddings.weight"])
        first = _FIRST_POSITION[config["model_type"]]
        self._positions = self._weight("embeddings.position_embeddings.weight")[first:]
        self._types = self._weight("embeddings.token_type_embeddings.weight")
        self._session = self._compile()
        self._most_tokens = min(most_tokens, len(self._positions))
        self._pieces: SentencePieceProcessor | None = None
        if config["model_type"] == "xlm-roberta" and quick and (folder / _PIECES).is_file():
            self._pieces = SentencePieceProcessor(str(folder / _PIECES))
        else:
            self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
            self._tokenizer.no_padding()
            self._tokenizer.enable_truncation(self._most_tokens)

    def tokenize(self, text: str, second: str | None = None) -> "Encoding":
        return self._tokenizer.encode(text, second)

    def states(self, tokens: "Encoding") -> np.ndarray:
        """Tokens × width, from the last layer."""
        return self._run(tokens.ids, tokens.type_ids, len(tokens.ids))

    def first_state(self, *texts: str) -> np.ndarray:
        """Of the token that stands for the whole text, or for the pair."""
        if self._pieces is None:
            tokens = self.tokenize(*texts)
            return self._run(tokens.ids, tokens.type_ids, 1)[0]
        # XLM-R counts pieces from 1, gives 3 to an unknown one, and writes <s> A </s></s> B </s>.
        pieces = (self._pieces.encode(text.encode(errors="replace")) for text in texts)
        *question, text = ([n + 1 if n else 3 for n in each] for each in pieces)
        opening = [*question[0][: self._most_tokens // 2], 2, 2] if question else []
        ids = [*[0, *opening, *text][: self._most_tokens - 1], 2]
        return self._run(ids, [0], 1)[0]

    def linear(self, name: str, states: np.ndarray) -> np.ndarray:
        """A layer of the model's head."""
        weight, bias = self._pair(name)
        return np.einsum("...i,oi->...o", states, weight) + bias  # BLAS would wake its threads

    def _run(self, ids: list[int], type_ids: list[int], rows: int) -> np.ndarray:
        words = np.concatenate([self._words[token : token + 1] for token in ids])
        types = self._types[np.minimum(type_ids, len(self._types) - 1)]
        states = words.astype(np.float32) + types + self._positions[: len(words)]
        states -= states.mean(-1, keepdims=True)
        states /= np.sqrt(states.var(-1, keepdims=True) + self._config["layer_norm_eps"])
        scale, shift = self._pair("embeddings.LayerNorm")
        given = {"x0": (states * scale + shift)[None], "rows": np.array([rows])}
        return self._session.run(None, given)[0][0]

    def _weight(self, name: str) -> np.ndarray:
        return self._file.get_tensor(self.names[name]).astype(np.float32, copy=False)

    def _pair(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        return self._weight(f"{name}.weight"), self._weight(f"{name}.bias")

    def _compile(self) -> Any:
        import onnx
        import onnxruntime

        constants: list[onnx.TensorProto] = []

        def enter(*arrays: np.ndarray) -> str:
            """Adds them to the graph, and lists their names."""
            names = [f"w{len(constants) + n}" for n in range(len(arrays))]
            constants.extend(map(onnx.numpy_helper.from_array, arrays, names))
            return ", ".join(names)

        layers, body = self._config["num_hidden_layers"], ""
        heads, epsilon = self._config["num_attention_heads"], self._config["layer_norm_eps"]
        for n in range(layers):
            parts = {}
            for part, name in (_PRODUCTS | _NORMS).items():
                pair = self._pair(f"encoder.layer.{n}.{name}")
                parts[part] = enter(*(pair if part in _NORMS else _rounded(*pair)))
            asked = "asked" if n == layers - 1 else f"x{n}"
            body += f"asked = Slice(x{n}, start, rows, axis)" * (n == layers - 1)
            body += _LAYER.format(
                n=n, next=n + 1, asked=asked, heads=heads, epsilon=epsilon, **parts
            )
        model = onnx.parser.parse_model(_GRAPH.format(layers=layers, body=body))
        model.graph.initializer.extend(constants)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        return onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )


def _rounded(weight: np.ndarray, bias: np.ndarray) -> tuple[np.ndarray, ...]:
    """Whole numbers (inputs × outputs), and each output's scale, zero point and bias."""
    scales = np.maximum(np.abs(weight).max(axis=1), 1e-12) / _LARGEST_WEIGHT
    whole = np.rint(weight / scales[:, None]).astype(np.int8).T
    return whole, scales, np.zeros(len(scales), np.int8), bias
