"""Writes Qwen2-VL-2B at its real size with seeded random weights, to time it with no download.

Usage: python scripts/write_random_qwen.py FOLDER && vlm-demo bench --model FOLDER

The real model shares its embeddings with its output layer. This one holds both, which adds 0.23
billion parameters to its memory and nothing to its work. Text costs it a token a byte.
"""

import sys
from pathlib import Path

from vlm_demo.diagnostics.stand_ins import FULL_SIZE, Size, layers, write_stand_in

_LARGER = FULL_SIZE["qwen2-vl-7b"]
SIZE = Size(
    _LARGER.architecture,
    _LARGER.text | layers(28, 1536, 8960, 12, num_key_value_heads=2, vocab_size=151_936),
    _LARGER.vision | {"hidden_size": 1536},
)

if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write_stand_in(SIZE, Path(sys.argv[1]))
