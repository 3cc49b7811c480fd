"""The `vlm-demo` command, which also lists its threads in `threads.json` on SIGUSR1."""

import json
import signal
import sys
import threading
import traceback
from pathlib import Path


def list_threads(*_: object) -> None:
    frames = sys._current_frames()
    threads = [
        {
            "id": thread.native_id,
            "name": thread.name,
            "stack": [step.name for step in traceback.extract_stack(frames[thread.ident])],
        }
        for thread in threading.enumerate()
        if thread.ident in frames
    ]
    partial = Path("threads.partial")
    partial.write_text(json.dumps(threads))
    partial.replace("threads.json")


def main() -> None:
    from vlm_demo.cli.main import main as command

    signal.signal(signal.SIGUSR1, list_threads)
    command()


if __name__ == "__main__":
    main()
