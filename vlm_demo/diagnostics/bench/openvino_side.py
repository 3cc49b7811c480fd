"""OpenVINO int8, through the interpreter of an environment that has it."""

import hashlib
import json
import subprocess
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from PIL import Image

from vlm_demo.core.errors import InputError, ModelError
from vlm_demo.diagnostics.bench.plain_side import PlainTimes
from vlm_demo.diagnostics.bench.workload import QUESTIONS, Workload

_SCRIPT = str(files("vlm_demo.diagnostics.bench") / "openvino_peer.py")


@dataclass(frozen=True)
class PeerTimes:
    versions: dict[str, str]
    conversation_s: list[float]
    conversation_prompts: list[list[int]]


def check(python: Path) -> None:
    """So that a wrong path or a broken environment is known before the long runs."""
    try:
        _call(python, {})
    except (OSError, ModelError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(
            f"{python} is not the Python of an environment with OpenVINO ({cause}); build one with"
            " scripts/install_openvino.sh."
        ) from error


def measure(python: Path, workload: Workload, plain: PlainTimes) -> PeerTimes:
    shape, options = plain.preprocessing

    def padded(page: Path) -> str:
        path = page.with_stem(f"{page.stem}-peer")
        with Image.open(page) as image:
            shape.draw(image).save(path)
        return str(path)

    job = {
        "model": str(plain.folder),
        "export": str(_export_folder(workload, plain.folder)),
        "options": options,
        "tokens": workload.max_tokens,
        "warm_up_page": padded(workload.page("warm-up")),
        "conversations": [
            {"page": padded(script.page), "turns": script.turns(len(QUESTIONS))}
            for script in plain.scripts
        ],
    }
    reply = _call(python, job)
    results = reply["results"]
    return PeerTimes(
        reply["versions"], [r["seconds"] for r in results], [r["prompt_tokens"] for r in results]
    )


def _export_folder(workload: Workload, model: Path) -> Path:
    """Exporting takes minutes, so it is kept for as long as the model's files stay the same."""
    state = sorted(
        (str(path), path.stat().st_mtime_ns) for path in model.iterdir() if path.is_file()
    )
    exports = workload.settings.data_dir / "openvino"
    exports.mkdir(parents=True, exist_ok=True)
    return exports / hashlib.sha256(repr(state).encode()).hexdigest()[:16]


def _call(python: Path, job: dict[str, Any]) -> dict[str, Any]:
    # Isolated, so that neither our packages nor the script's neighbours are imported.
    run = subprocess.run(
        [python, "-I", _SCRIPT], input=json.dumps(job), capture_output=True, text=True
    )
    lines = run.stdout.splitlines()
    if run.returncode == 0 and lines and lines[-1].startswith("{"):
        return json.loads(lines[-1])
    last = (run.stderr.strip().splitlines() or ["it gave no result"])[-1]
    raise ModelError(last.rstrip(".")[:300]) from RuntimeError(run.stderr)
