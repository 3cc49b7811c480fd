import subprocess
import sys

import pytest

# In a process of its own, since the size of oneDNN's caches is fixed by the first product.
SCRIPT = """
import psutil, torch
from vlm_demo.backends.local.engine.kernels import choose_kernels

kernels = choose_kernels("cpu", torch.float32, False, False)
products = [kernels.text_product(torch.randn(outputs, 64), None) for outputs in (64, 128, 256)]
for lengths in (range(1, 40), range(40, 257)):
    for rows in lengths:
        for product in products:
            product(torch.ones(rows, 64))
    print(psutil.Process().memory_info().rss)
"""


@pytest.mark.slow
def test_prompts_of_ever_new_lengths_do_not_fill_memory_with_compiled_kernels():
    printed = subprocess.check_output([sys.executable, "-c", SCRIPT])
    early, late = map(int, printed.split())
    assert late - early < 50e6  # over 300 MB with oneDNN's own limit
