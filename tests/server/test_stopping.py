import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

pytestmark = pytest.mark.slow
SERVER = """
import subprocess, sys, threading
from vlm_demo.server import process

process._GRACE_S = 0.2
with process.StopSignals() as stop:
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
    threading.Thread(target=threading.Event().wait).start()
    if sys.argv[1] != "starting":
        threading.Timer(0.3, print, [child.pid]).start()
        stop.wait()
    else:
        print(child.pid)
    if sys.argv[1] != "serving":
        threading.Event().wait()
"""


@pytest.mark.parametrize("state", ["starting", "serving", "loading for ever"])
def test_sigterm_ends_the_process_and_its_children_with_status_0(state):
    command = [sys.executable, "-u", "-c", SERVER, state]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            child = psutil.Process(int(server.stdout.readline()))
            server.send_signal(signal.SIGTERM)
            assert server.wait(10) == 0
        finally:
            server.kill()
    psutil.wait_procs([child], timeout=1)
    with suppress(psutil.NoSuchProcess):  # it may be reaped at any moment
        assert child.status() == psutil.STATUS_ZOMBIE
