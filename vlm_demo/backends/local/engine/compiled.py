"""The language model on a CPU: each pass is one call of onnxruntime, on the graph of export.py."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from vlm_demo.backends.local.conversions import Conversions
from vlm_demo.backends.local.engine.decoder import Chunk, Decoder
from vlm_demo.backends.local.engine.key_values import KeyValues, capacity_for
from vlm_demo.backends.local.machine.devices import discard

_GRAPH = "decoder.onnx"


class CompiledDecoder(Decoder):
    def __init__(self, model: Any, conversions: Conversions) -> None:
        super().__init__(model, torch.float32)
        text = model.get_decoder()
        added = len(getattr(model.get_encoder(modality="image"), "deepstack_visual_indexes", ()))

        def write(folder: Path) -> None:
            from vlm_demo.backends.local.engine.export import export

            layers = conversions.counted(list(text.layers), "language model")
            export(model, layers, folder / _GRAPH, added)

        def read(folder: Path) -> Any:
            for weight in (*text.layers.parameters(), *model.lm_head.parameters()):
                if weight.data_ptr() != self._table.data_ptr():
                    discard(weight)
            del text.layers[:]
            model.lm_head = None
            return _session(folder / _GRAPH)

        self._session = conversions.load("decoder", write, read)
        self._no_additions = torch.zeros(added, 1, 1)
        self._binding = self._session.io_binding()
        self._bound: object = None
        self._batched = WeakSet[KeyValues]()  # whose rows of the latest block are still wanted

    def forward(self, chunks: Sequence[Chunk]) -> list[Tensor | None]:
        """Answers take a step together. Each prompt goes alone, as it reads its weights anyway."""
        steps = [chunk for chunk in chunks if chunk.is_step and chunk.additions is None]
        steps.sort(key=lambda chunk: chunk.cache.block.data_ptr())  # as they lie in their block
        groups = [[chunk] for chunk in chunks if chunk not in steps] + [steps] * bool(steps)
        logits = {c: row for g in groups for c, row in zip(g, self._run(g), strict=True)}
        return [logits[chunk] if chunk.scored else None for chunk in chunks]

    def _run(self, chunks: list[Chunk]) -> Tensor:
        batch, rows = len(chunks), len(chunks[0].embeddings)
        ends = np.array([len(chunk.cache) + rows - 1 for chunk in chunks], np.int32)
        block = self._block([chunk.cache for chunk in chunks], int(ends.max()) + 1)
        self._bind(block)
        hidden, (cos, sin) = self.inputs(chunks)
        half, additions = self.shape.head_size // 2, chunks[0].additions
        tensors = {"hidden": hidden, "cos": cos[..., half:], "sin": sin[..., half:]}
        given = {name: each.reshape(batch, rows, -1).contiguous() for name, each in tensors.items()}
        for n, addition in enumerate(self._no_additions if additions is None else additions):
            given[f"added{n}"] = addition[None]
        arrays = {name: each.numpy() for name, each in given.items()}
        arrays |= {"ends": ends, "longest": np.array(ends.max() + 1)}
        for name, array in arrays.items():
            self._binding.bind_cpu_input(name, array)
        self._binding.bind_output("logits")
        self._session.run_with_iobinding(self._binding)
        return torch.from_numpy(self._binding.get_outputs()[0].numpy()[:, 0].copy())

    def _block(self, caches: list[KeyValues], length: int) -> Tensor:
        """(layers, 2, batch, heads, capacity, size). The caches of a batch move into one block."""
        block = caches[0].batch
        if len(caches) == 1:
            if block is not None and block.shape[2] > 2 * len(self._batched):
                caches[0].move_to(self.shape.empty(capacity_for(length)))
            caches[0].reserve(length)
            return caches[0].block[:, :, None]
        # When some leave, the rest close ranks, unless that would hold far more than they need.
        if (
            block is None
            or any(cache.batch is not block for cache in caches)
            or set(caches) != set(self._batched)
            or block.shape[2] > 2 * len(caches)
            or block.shape[4] < length
        ):
            block = self.shape.empty(capacity_for(length), len(caches))
            self._batched = WeakSet(caches)
        for cache, row in zip(caches, block.unbind(2), strict=False):
            if cache.block.data_ptr() != row.data_ptr():
                cache.move_to(row, block)
        return block[:, :, : len(caches)]

    def _bind(self, block: Tensor) -> None:
        """Each cache is both input and output, so the new rows are written in place."""
        layout = block.data_ptr(), block.shape, block.stride()
        if layout == self._bound:
            return
        self._binding.clear_binding_outputs()
        self._binding.bind_output("logits")  # so that it is the first
        for n, layer in enumerate(block):
            for kind, cache in zip(("keys", "values"), layer, strict=True):
                memory = "cpu", 0, np.float32, cache.shape, cache.data_ptr()
                self._binding.bind_input(f"{kind}{n}", *memory)
                self._binding.bind_output(f"new_{kind}{n}", *memory)
        self._bound = layout


def _session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    # The graph is written as it should run, and a fusion could let one row affect another.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = False  # it would keep a plan for each length of prompt
    options.add_session_config_entry("session.force_spinning_stop", "1")  # torch needs the cores
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
