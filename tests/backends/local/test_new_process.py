"""What shows only in a new process: first imports, oneDNN's first product, and the exit.

One process serves all three tests, since importing torch and transformers takes most of the time.
"""

import json
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.support.hub import mock_hub
from tests.support.miniatures import miniature

pytestmark = pytest.mark.slow

SCRIPT = """
import gc, json, sys
from concurrent.futures import ThreadPoolExecutor
gc.set_threshold(50_000, 20, 20)
from vlm_demo.backends.local.pool import ModelPool
from vlm_demo.core.catalog import Catalog
from vlm_demo.core.settings import Settings

def pool_for(engine):
    return ModelPool(Catalog.load(), Settings(device="cpu", engine=engine, probe=False))

fast = pool_for("fast")
with ThreadPoolExecutor() as threads:
    loads = list(threads.map(lambda name: list(fast.load(name))[-1].finish_reason, sys.argv[1:]))

import psutil, torch
from vlm_demo.backends.local.engine.kernels import choose_kernels

kernels, memory = choose_kernels(fast.hardware, torch.float32), []
products = [kernels.text_product(torch.randn(outputs, 64), None) for outputs in (64, 128, 256)]
for lengths in (range(1, 40), range(40, 257)):
    for rows in lengths:
        for product in products:
            product(torch.ones(rows, 64))
    memory.append(psutil.Process().memory_info().rss)

from tests.support.hosting import question, read_until
from vlm_demo.core.events import Token

endless, pools = question(tokens=8000, colour="red"), [pool_for("reference"), fast]
streams = [pool.backend(sys.argv[1]).stream(endless) for pool in pools]
for stream in streams:
    read_until(stream, Token)
try:
    print(json.dumps({"loads": loads, "memory": memory}), flush=True)
    list(stream)
except KeyboardInterrupt:
    sys.exit(130)
"""


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    names = [miniature("qwen2_vl"), miniature("llava"), "smolvlm-256m"]
    with mock_hub(tmp_path_factory.mktemp("hub") / "cache") as hub:
        hub.add("HuggingFaceTB/SmolVLM-256M-Instruct", miniature("idefics3"))
        with subprocess.Popen(
            [sys.executable, "-c", SCRIPT, *names],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            report = process.stdout.readline()
            process.send_signal(signal.SIGINT)
            printed = process.communicate()
    assert report, printed
    return SimpleNamespace(**json.loads(report), printed=printed, status=process.returncode)


def test_several_threads_can_be_the_first_to_open_a_model(interrupted):
    assert interrupted.loads == ["stop"] * 3


def test_prompts_of_ever_new_lengths_do_not_fill_memory_with_compiled_kernels(interrupted):
    early, late = interrupted.memory
    assert late - early < 50e6  # over 300 MB with oneDNN's own limit


def test_the_process_exits_cleanly_and_quietly_in_mid_answer(interrupted):
    assert (interrupted.printed, interrupted.status) == (("", ""), 130)
