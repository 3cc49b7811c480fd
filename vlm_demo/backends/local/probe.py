"""An engine proves itself on the loaded model before it serves, and the verdict is remembered."""

import copy
import hashlib
import json
import random
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from vlm_demo import backends
from vlm_demo.backends.checkpoints.checkpoint import Checkpoint
from vlm_demo.backends.checkpoints.loading import is_out_of_memory
from vlm_demo.backends.contract import Clip, Part, Picture, PromptTurn, Request
from vlm_demo.backends.families.base import Family
from vlm_demo.backends.local.caches import Caches
from vlm_demo.backends.local.comparison import LISTED, Mismatch, Yardstick
from vlm_demo.backends.local.jobs import Job, Runner
from vlm_demo.backends.local.reference import between_layers
from vlm_demo.backends.progress import Abandoned, Progress
from vlm_demo.core.errors import first_line
from vlm_demo.core.events import Done, Token
from vlm_demo.core.settings import Settings, on_zero_gpu

FAILED = "failed its probe"

_ANSWER_TOKENS = 12
_SHARED_TOKENS = 72  # enough for two answers to attend to them together
_CACHE_BYTES = 1 << 30  # its own, so that the verdict holds for any budget


@dataclass
class Probe:
    checkpoint: Checkpoint
    circumstances: Sequence[object]  # all else that could change a verdict: device, dtype, kernels
    settings: Settings
    progress: Progress
    _yardstick: Yardstick | None = None

    @cached_property
    def _family(self) -> Family:
        """With room for our requests, however short the operator keeps the users'."""
        family = copy.copy(self.checkpoint.family)
        family.context_tokens = sys.maxsize
        return family

    def run(
        self,
        engine: str,
        model: Callable[[], Any],
        start: Callable[[], Runner],
        quantize: str = "none",
        manner: str = "",
    ) -> str:
        """How the engine fails; empty if it passes. `start` may take the model apart."""
        if on_zero_gpu():
            return "cannot be probed, as ZeroGPU gives no GPU while a model loads"
        if not self.settings.probe:
            return ""
        record = self.settings.data_dir / "probes" / f"{self._key(engine + manner)}.json"
        with suppress(OSError, ValueError):
            match json.loads(record.read_bytes()):
                case {"fault": str(fault)}:
                    return fault
        self.progress.report(f"Checking the {engine} engine on {self.progress.name}, this once")
        try:
            fault = self._try(model, start, quantize)
        except Abandoned:
            raise
        except Exception as error:
            fault = f"{FAILED} ({first_line(error)})"
            if is_out_of_memory(error) or isinstance(error, OSError) or "CUDA" in str(error):
                return fault  # the machine's trouble may pass, so it is not remembered
        with suppress(OSError):
            for folder in (self.settings.data_dir, record.parent):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            record.write_text(json.dumps({"fault": fault}))
        return fault

    def _try(self, model: Callable[[], Any], start: Callable[[], Runner], quantize: str) -> str:
        case, cases = "the model itself", self._cases
        requests = list(cases.values())
        try:
            if self._yardstick is None:
                with between_layers(model(), self.progress.check):
                    self._yardstick = Yardstick.measure(model(), self._family, requests)
            yardstick = self._yardstick.allowing(quantize)
            runner = start()
            runner.caches = Caches(_CACHE_BYTES)
            # At first some write while others read. Then, from the caches, all write together.
            for history in ("", ", cached"):
                answers = self._answers(runner, requests)
                for name, answer in zip(cases, answers, strict=True):
                    case = name + history
                    yardstick.judge(answer)
        except Mismatch as mismatch:
            return f"{FAILED} ({case}: {mismatch})"
        return ""

    def _answers(
        self, runner: Runner, requests: list[Request]
    ) -> list[tuple[Request, list[Token]]]:
        jobs = [Job("it", self._family, each, self._family.prompt(each)) for each in requests]
        waiting, unfinished = list(jobs), len(jobs)
        try:
            while unfinished:
                self.progress.check()
                while waiting and runner.has_room(waiting[0]):
                    runner.add(waiting.pop(0))
                for _, outcome in runner.step():
                    if not isinstance(outcome, Done):
                        raise outcome
                    unfinished -= 1
        finally:
            runner.close()
        tokens = ([e for e in job.arrivals.queue if isinstance(e, Token)] for job in jobs)
        return list(zip(requests, tokens, strict=True))

    @cached_property
    def _cases(self) -> dict[str, Request]:
        """Each answer copies from its prompt, which takes attention to be right."""
        family, chance = self._family, random.Random(0)
        colours = Image.frombytes("RGB", (8, 6), chance.randbytes(8 * 6 * 3)).resize((224, 168))
        numbers = [f" {number}" for number in chance.sample(range(10, 100), 80)]
        encode = family.vocabulary.encode_plainly
        numbers = numbers[: len(numbers) * _SHARED_TOKENS // len(encode("".join(numbers)))]
        half = len(numbers) // 2

        def request(copied: list[str], *parts: Part, earlier: Sequence[PromptTurn] = ()) -> Request:
            forced = tuple(encode("".join(copied))[:_ANSWER_TOKENS])
            turns = (*earlier, PromptTurn("user", parts))
            return Request(turns, "low", top_logprobs=LISTED, forced_tokens=forced)

        text = request(numbers, "Numbers:", *numbers, ". Repeat them.")
        similar = request(numbers[half:], "Numbers:", *numbers, ". Give the last half.")
        cases = {"a text": text, "a similar text": similar}
        picture = partial(request, numbers, Picture(colours), "Repeat:", *numbers[:8])
        if family.tuned:
            return {"a picture": picture(), **cases}
        # We know neither whether it can add a picture to its cache, nor how it reads a video.
        cases["a picture"] = picture(earlier=(*text.turns, PromptTurn("assistant", ("No.",))))
        if family.takes_video:
            clip = Clip((colours, colours.rotate(180)), (0.0, 1.0), 2.0)
            cases["a video"] = request(numbers, clip, "Repeat:", *numbers[:8])
        return cases

    def _key(self, engine: str) -> str:
        facts = engine, self.version, self._family.preprocessing, self.circumstances
        return hashlib.sha256(repr(facts).encode()).hexdigest()

    @cached_property
    def version(self) -> str:
        """Of the checkpoint's files, and of the code that runs them."""
        snapshot = self.checkpoint.snapshot
        parts = filter(None, (snapshot, snapshot.tower, snapshot.adapter))
        paths = sorted(path for part in parts for path in part.folder.iterdir() if path.is_file())
        # A Hub folder is named by its revision, and a file that is saved again gets new times.
        files = [(p, (s := p.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for p in paths]
        runtime = [each.version for each in metadata.distributions(name="onnxruntime")]
        versions = torch.__version__, transformers.__version__, runtime, _own_version()
        return hashlib.sha256(repr((files, versions)).encode()).hexdigest()


@cache
def _own_version() -> bytes:
    """Of the code itself, since a checkout changes under one version number."""
    sources = sorted(Path(backends.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()
