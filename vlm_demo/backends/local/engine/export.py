"""Writes the language model as one ONNX graph, with 8-bit products and fused attention."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import onnx
import torch
from torch import Tensor

from vlm_demo.backends.checkpoints.unmerged import Unmerged, base_of
from vlm_demo.backends.local.engine.rounding import LARGEST, ZERO, hadamard, rounded_weight
from vlm_demo.backends.local.machine.devices import discard

_WEIGHTS = "weights"
_ALIGNMENT = 64
_ACTIVATIONS = {
    "silu": "com.microsoft.QuickGelu<alpha = 1.0>",
    "gelu": "com.microsoft.Gelu",
    "gelu_pytorch_tanh": "com.microsoft.FastGelu",
}
# `ends` are the places of each sequence's last row, and `longest` is the greatest of them plus one.
_GRAPH = """
<ir_version: 11, opset_import: ["" : 23, "com.microsoft" : 1]>
decoder (
    float[batch, rows, {width}] hidden, float[batch, rows, {half}] cos,
    float[batch, rows, {half}] sin, int32[batch] ends, int32 longest, {inputs}
) => (float[batch, 1, tokens] logits, {outputs})
<float step = {{{step:e}}}, uint8 zero = {{{zero}}}, float one = {{1.0}}, int64[1] last = {{-1}},
 int64[3] flat = {{0, 0, -1}}>
{{ {body} }}
"""


def export(model: Any, layers: Iterable[Any], path: Path, added_layers: int) -> None:
    """Spoils each weight as it goes. The first `added_layers` take an input to add to their own."""
    text = model.get_decoder()
    size, width = text.layers[0].self_attn.head_dim, text.embed_tokens.weight.shape[1]
    cache = f"float[batch, {text.config.num_key_value_heads}, capacity, {size}]"
    caches = [f"{kind}{n}" for n in range(len(text.layers)) for kind in ("keys", "values")]
    added = [f"added{n}" for n in range(added_layers)]
    with path.with_name(_WEIGHTS).open("wb") as file:
        graph, hidden = _Graph(file, text.embed_tokens.weight), "hidden"
        for n, layer in enumerate(layers):
            hidden = graph.layer(hidden, layer, n, text.config)
            hidden = graph.node("Add", hidden, added[n]) if n < added_layers else hidden
        hidden = graph.norm(graph.node("Gather<axis = 1>", hidden, "last"), text.norm)
        graph.lines.append(f"logits = Identity({graph.products(hidden, model.lm_head)[0]})")
    inputs = [f"{cache} {name}" for name in caches]
    inputs += [f"float[b{n}, r{n}, w{n}] {name}" for n, name in enumerate(added)]
    written = onnx.parser.parse_model(
        _GRAPH.format(
            width=width,
            half=size // 2,
            inputs=", ".join(inputs),
            outputs=", ".join(f"{cache} new_{name}" for name in caches),
            step=1 / LARGEST,
            zero=ZERO,
            body="\n".join(graph.lines),
        )
    )
    written.graph.initializer.extend(graph.constants)
    path.write_bytes(written.SerializeToString())


class _Graph:
    """Each method adds nodes, and gives the name of their result."""

    def __init__(self, weights: BinaryIO, embeddings: Tensor) -> None:
        self.lines: list[str] = []
        self.constants: list[onnx.TensorProto] = []
        self._weights = weights
        self._embeddings = embeddings

    def layer(self, hidden: str, layer: Any, n: int, config: Any) -> str:
        attention, mlp = layer.self_attn, layer.mlp
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        queries, keys, values = self.products(
            self.norm(hidden, layer.input_layernorm), *projections
        )
        heads, key_heads = (len(each.weight) // attention.head_dim for each in projections[:2])
        queries = self._turned(queries, heads, getattr(attention, "q_norm", None))
        keys = self._turned(keys, key_heads, getattr(attention, "k_norm", None))
        self.lines.append(
            f"mixed{n}, new_keys{n}, new_values{n} = com.microsoft.GroupQueryAttention"
            f"<num_heads = {heads}, kv_num_heads = {key_heads}>"
            f"({queries}, {keys}, {values}, keys{n}, values{n}, ends, longest)"
        )
        hidden = self.node("Add", hidden, *self.products(f"mixed{n}", attention.o_proj))
        normed = self.norm(hidden, layer.post_attention_layernorm)
        gate, up = self.products(normed, mlp.gate_proj, mlp.up_proj)
        gated = self.node("Mul", self.node(_ACTIVATIONS[config.hidden_act], gate), up)
        return self.node("Add", hidden, *self.products(gated, mlp.down_proj))

    def norm(self, rows: str, norm: Any) -> str:
        operator = f"RMSNormalization<epsilon = {norm.variance_epsilon:e}>"
        return self.node(operator, rows, norm.weight.float())

    def products(self, rows: str, *linears: Any) -> list[str]:
        """Each row has its own scale, so none affects another."""
        matrix = hadamard(linears[0].weight.shape[1])
        runs = self.node("Reshape", rows, [0, 0, -1, len(matrix)])
        mixed = self.node("Reshape", self.node("MatMul", runs, matrix), "flat")
        largest = self.node("ReduceMax", self.node("Abs", mixed), "last")
        whole = self.node("QuantizeLinear", self.node("Div", mixed, largest), "step", "zero")
        return [self._product(rows, whole, largest, linear) for linear in linears]

    def node(self, operator: str, *inputs: str | Tensor | list[int]) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self.lines.append(f"{(name := f'n{len(self.lines)}')} = {operator}({', '.join(names)})")
        return name

    def _product(self, rows: str, whole: str, largest: str, linear: Any) -> str:
        base = base_of(linear)
        values, scales = rounded_weight(base.weight)
        if base.weight.data_ptr() != self._embeddings.data_ptr():
            discard(base.weight)
        operands = whole, values.T, "one", scales / LARGEST, "zero"
        output = self.node(
            "Mul", self.node("com.microsoft.MatMulIntegerToFloat", *operands), largest
        )
        output = self._unless_none("Add", output, base.bias)
        if not isinstance(linear, Unmerged):
            return output
        lora: Any = linear.lora
        change = self.node("MatMul", self.node("MatMul", rows, lora.down.T), lora.up.T)
        output = self.node("Add", self._unless_none("Mul", output, lora.gain), change)
        return self._unless_none("Add", output, lora.bias)

    def _unless_none(self, operator: str, rows: str, vector: Tensor | None) -> str:
        return rows if vector is None else self.node(operator, rows, vector.float())

    def _turned(self, rows: str, heads: int, norm: Any) -> str:
        if norm is not None:
            by_head = self.node("Reshape", rows, [0, 0, heads, -1])
            rows = self.node("Reshape", self.norm(by_head, norm), "flat")
        return self.node(f"RotaryEmbedding<num_heads = {heads}>", rows, "cos", "sin")

    def _constant(self, values: Tensor | list[int]) -> str:
        """Weights go to a file of their own, as a graph may hold only 2 GB."""
        array = torch.as_tensor(values).detach().contiguous().numpy()
        constant = onnx.numpy_helper.from_array(array, f"c{len(self.constants)}")
        if not isinstance(values, list):
            offset = self._weights.seek(-self._weights.tell() % _ALIGNMENT, 1)
            length = self._weights.write(array.data)
            onnx.external_data_helper.set_external_data(constant, _WEIGHTS, offset, length)
            constant.ClearField("raw_data")
        self.constants.append(constant)
        return constant.name
