"""A lease's process with a scripted model: `python -m … ADDRESS SECONDS`."""

import itertools
import sys

from tests.support.scripted import ScriptedBackend
from vlm_demo.backends.zerogpu import serve
from vlm_demo.core.errors import TooLongError


def script(request):
    match request.turns[0].parts[-1]:
        case "refuse":
            raise TooLongError("The prompt is too long.")
        case "crash":
            return ["Half", ZeroDivisionError("division by zero")]
        case "go on":
            return itertools.islice(itertools.repeat(" word"), 5000)
        case question:
            return f"You said {question}"


if __name__ == "__main__":
    serve(lambda _: ScriptedBackend(script, delay_s=0.005), sys.argv[1], int(sys.argv[2]))
