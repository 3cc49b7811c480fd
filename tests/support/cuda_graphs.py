"""torch's CUDA graphs, imitated on the CPU.

A capture records kernels and computes nothing that may be used. A replay runs them again on the
same tensors, with no Python in between. Reading a value on the host, or bringing one from it, ends
the capture with an error.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_NEED_THE_HOST = {"lift_fresh", "nonzero", "masked_select"}


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels, self.replays = [], 0

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        result = kernel(*args, **kwargs or {})
        outputs = tree_leaves(result)
        if kernel.overloadpacket.__name__ in _NEED_THE_HOST or not all(
            map(torch.is_tensor, outputs)
        ):
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        self.kernels.append((kernel, args, kwargs or {}, outputs))
        return result

    def replay(self):
        self.replays += 1
        for kernel, args, kwargs, outputs in self.kernels:
            for old, new in zip(outputs, tree_leaves(kernel(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():  # neither a view nor done in place
                    old.copy_(new)


def imitate(monkeypatch):
    """Gives the list of the graphs that have been captured."""
    graphs = []

    @contextmanager
    def capture(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
        with cuda_graph:
            yield
        cuda_graph.kernels[-1][-1][0].fill_(torch.nan)  # the result comes only with a replay
        graphs.append(cuda_graph)

    def stream(device=None):
        return SimpleNamespace(wait_stream=lambda other: None)

    stand_ins = {"CUDAGraph": Graph, "graph": capture, "graph_pool_handle": object}
    stand_ins |= {"Stream": stream, "current_stream": stream}
    for name, stand_in in (stand_ins | {"stream": nullcontext, "device": nullcontext}).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return graphs
