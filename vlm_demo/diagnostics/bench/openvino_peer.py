"""Answers on OpenVINO int8, for the benchmark.

A script for the interpreter of a separate environment, so it imports nothing of vlm_demo.
Usage: openvino_peer.py [EXPORT]. It prints its version, then a line of JSON for each that it reads.
"""

import json
import sys
import time
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any

from optimum.intel import OVModelForVisualCausalLM  # type: ignore[import-not-found]
from PIL import Image
from transformers import AutoProcessor


def answer(model: Any, processor: Any, job: dict[str, Any]) -> tuple[int, float, float]:
    """The prompt's length, and the seconds to the first token and the last."""
    image, tokens = Image.open(job["page"]).convert("RGB"), job["tokens"]
    content = [{"type": "image"}, {"type": "text", "text": job["question"]}]
    asked_at, times = time.perf_counter(), []
    messages = [{"role": "user", "content": content}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=prompt, images=[image], return_tensors="pt", **job["options"])
    if job["users"] > 1:  # only the writing is timed, so the pixels need not be read
        inputs = {n: inputs[n].repeat(job["users"], 1) for n in ("input_ids", "attention_mask")}
    clock = SimpleNamespace(put=lambda _: times.append(time.perf_counter() - asked_at), end=list)
    lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
    model.generate(**inputs, **lengths, do_sample=False, streamer=clock)
    if (written := len(times) - 1) != tokens:  # the first is the prompt
        raise RuntimeError(f"it wrote {written} tokens instead of {tokens}")
    return inputs["input_ids"].shape[1], times[1], times[-1]


def main() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    versions = {name: version(name) for name in ("openvino", "optimum-intel")}
    print(json.dumps(versions), file=replies, flush=True)
    for folder in sys.argv[1:]:  # without one, this only checks the environment
        model = OVModelForVisualCausalLM.from_pretrained(folder)
        processor = AutoProcessor.from_pretrained(folder)
        for line in sys.stdin:
            print(json.dumps(answer(model, processor, json.loads(line))), file=replies, flush=True)


if __name__ == "__main__":
    main()
