"""Times conversations on OpenVINO int8, for the benchmark.

A script for the interpreter of a separate environment, so it imports nothing of vlm_demo. It reads
one job as JSON on standard input and prints the result as its last line.
"""

import json
import shutil
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

from optimum.intel import OVModelForVisualCausalLM  # type: ignore[import-not-found]
from PIL import Image
from transformers import AutoProcessor


def export(model: str, target: Path) -> None:
    draft = target.with_suffix(".partial")
    shutil.rmtree(draft, ignore_errors=True)
    command = [sys.executable, "-m", "optimum.commands.optimum_cli", "export", "openvino"]
    options = ["--model", model, "--task", "image-text-to-text", "--weight-format", "int8"]
    subprocess.run([*command, *options, str(draft)], stdout=sys.stderr, check=True)
    draft.rename(target)


class Peer:
    def __init__(self, folder: Path, options: dict[str, Any]) -> None:
        self._model = OVModelForVisualCausalLM.from_pretrained(folder)
        self._processor = AutoProcessor.from_pretrained(folder)
        self._options = options

    def converse(self, page: str, turns: list[str], tokens: int) -> dict[str, Any]:
        """The earlier answers are given, so that its prompts are those of the other side."""
        image = Image.open(page).convert("RGB")
        started_at = time.perf_counter()
        counts = [self._answer(image, turns[:n], tokens) for n in range(1, len(turns) + 1, 2)]
        return {"seconds": time.perf_counter() - started_at, "prompt_tokens": counts}

    def _answer(self, image: Any, turns: list[str], tokens: int) -> int:
        messages: list[dict[str, Any]] = [
            {"role": ("user", "assistant")[n % 2], "content": [{"type": "text", "text": text}]}
            for n, text in enumerate(turns)
        ]
        messages[0]["content"].insert(0, {"type": "image"})
        prompt = self._processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = self._processor(text=prompt, images=[image], return_tensors="pt", **self._options)
        output = self._model.generate(
            **inputs, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens
        )
        prompt_tokens = inputs["input_ids"].shape[1]
        if (written := output.shape[1] - prompt_tokens) != tokens:
            raise RuntimeError(f"it wrote {written} tokens instead of {tokens}")
        return prompt_tokens


def main() -> None:
    job = json.load(sys.stdin)
    versions = {name: version(name) for name in ("openvino", "optimum-intel", "transformers")}
    results = []
    if conversations := job.get("conversations"):  # without any, this only checks the environment
        folder = Path(job["export"])
        if not folder.is_dir():
            export(job["model"], folder)
        peer = Peer(folder, job["options"])
        peer.converse(job["warm_up_page"], conversations[0]["turns"][:1], 4)
        results = [peer.converse(c["page"], c["turns"], job["tokens"]) for c in conversations]
    print(json.dumps({"versions": versions, "results": results}))


if __name__ == "__main__":
    main()
