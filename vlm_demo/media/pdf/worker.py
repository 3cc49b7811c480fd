"""A PDF worker's main loop. It ends when its standard input does, as when the app dies."""

import faulthandler
import gc
import os
import sys
from typing import BinaryIO

from vlm_demo.core.errors import first_line
from vlm_demo.media.pdf.protocol import Failure, receive, send

_GRACE_SECONDS = 2
_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # a page makes several for each glyph, and no cycles


def main(job_seconds: float) -> None:
    replies = _take_standard_output()
    try:
        from vlm_demo.media.pdf.jobs import run
    except Exception as error:
        send(replies, Failure("crash", first_line(error)))
        return
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    send(replies, "ready")
    while True:
        try:
            job = receive(sys.stdin.buffer)
        except EOFError:
            return
        # The app ends a job that hangs, but it may have died meanwhile. This watchdog works even
        # while MuPDF holds the interpreter lock.
        faulthandler.dump_traceback_later(job_seconds + _GRACE_SECONDS, exit=True)
        reply = run(job)
        faulthandler.cancel_dump_traceback_later()
        send(replies, reply)


def _take_standard_output() -> BinaryIO:
    """Keep the pipe for replies alone, since MuPDF prints its complaints to standard output."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return replies


if __name__ == "__main__":
    main(float(sys.argv[1]))
