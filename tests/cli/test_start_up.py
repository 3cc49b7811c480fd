"""What a command's own process leaves out, and that its answers stay the same."""

import json
import subprocess
import sys

import pytest

from tests.support.adapters import save_adapter
from tests.support.files import text_picture
from tests.support.miniatures import miniature
from tests.support.server import ROOT, fetch, serving
from vlm_demo.backends.local.machine.forecast import plain_cpu

pytestmark = pytest.mark.slow
takes_shortcuts = pytest.mark.skipif(not plain_cpu("auto"), reason="needs Linux and no GPU")
TUNED = ("qwen2_vl", "llava_next", "idefics3")
NOT_FOR_AN_ANSWER = {
    *("torch._dynamo", "torch._meta_registrations", "torch.distributed.tensor", "sympy"),
    *("accelerate", "peft", "torchvision.models", "pandas", "gradio", "vlm_demo.tasks.batch.task"),
}
# Runs each command in the one process, and prints after each what has been imported.
IN_TURN = """
import gc, json, sys
from vlm_demo.cli import main, process

def in_turn(commands, one=main.main):
    for arguments in commands:
        assert one(arguments) == 0
        print(json.dumps([list(sys.modules), gc.isenabled() and gc.get_freeze_count()]))
    return 0

main.main = in_turn
process.run(json.loads(sys.argv[1]))
"""
UNTIL_THE_PAGE = """
import sys
from vlm_demo.cli import process, serve

def tell(message):
    if "is at" in message:
        stubs = sys.modules["gradio.component_meta"].create_or_modify_pyi.__module__
        print({"torch", "transformers", "pandas"} & set(sys.modules), stubs, flush=True)
    print(message, flush=True)

serve.tell = tell
process.run(["serve", *sys.argv[1:]])
"""


def python(script, *arguments):
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@takes_shortcuts
def test_each_kind_of_model_answers_the_same_with_less_imported(command, tmp_path):
    text_picture("Hello", (320, 240)).save(tmp_path / "a.png")
    ask = ["ask", str(tmp_path / "a.png"), "-q", "What?", "--json", "--max-tokens", "4"]
    ask += ["--device", "cpu", "--dtype", "float32", "--detail", "low", "--model"]
    commands = [[*ask, str(miniature(each))] for each in (*TUNED, "gemma3")]
    # In the first, before any other has imported what sampling needs.
    commands[0] += ["--temperature", "1", "--top-p", "0.9", "--seed", "1"]
    result = python(IN_TURN, json.dumps(commands))
    assert result.returncode == 0, result.stderr
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    for arguments, quick in zip(commands, lines[::2], strict=True):
        usual = json.loads(command(*arguments).out)
        assert quick | {"timings": None} == usual | {"timings": None}
    modules, frozen = lines[1::2][len(TUNED) - 1]
    assert NOT_FOR_AN_ANSWER.isdisjoint(modules)
    assert frozen > 100_000


def test_an_adapter_loads_with_nothing_imported_before_it(command, tmp_path):
    adapter = save_adapter(tmp_path / "lora", miniature("qwen2_vl")).folder
    text_picture("Hello", (320, 240)).save(tmp_path / "a.png")
    ask = ["ask", str(tmp_path / "a.png"), "-q", "What?", "--json", "--max-tokens", "4"]
    ask += ["--device", "cpu", "--model", str(miniature("qwen2_vl")), "--adapter", str(adapter)]
    result = python(IN_TURN, json.dumps([ask]))
    assert result.returncode == 0, result.stderr
    quick, usual = json.loads(result.stdout.splitlines()[0]), json.loads(command(*ask).out)
    assert quick | {"timings": None} == usual | {"timings": None}


def test_a_library_finds_the_rest_of_torch_when_it_looks():
    script = "from vlm_demo.cli.shortcuts import import_less; import_less(); import torch"
    script += "; torch.distributed.tensor.DTensor; torch.Generator()"
    result = python(script)
    assert result.returncode == 0, result.stderr


@takes_shortcuts
@pytest.mark.parametrize("named", [False, True])
def test_the_page_does_not_wait_for_torch(tmp_path, named):
    flags = ["--device", "cpu", *(["--model", miniature("llava")] if named else [])]
    program, env = (sys.executable, "-c", UNTIL_THE_PAGE), {"PYTHONPATH": str(ROOT)}
    with serving(tmp_path, *flags, command=program, env=env) as (url, _):
        assert b"attention" in fetch(url)  # on the model's card
    assert (tmp_path / "server.log").read_text().startswith("set() vlm_demo.cli.shortcuts\n")


def test_the_end_keeps_the_status_the_output_and_every_handler_but_frees_nothing():
    script = """
import atexit
from vlm_demo.cli import main, process

class Kept:
    def __del__(self):
        print("freed")

kept = Kept()
main.main = lambda _: atexit.register(print, "handled", end="") and 3
process.run()
"""
    result = python(script)
    assert (result.returncode, result.stdout) == (3, "handled")
