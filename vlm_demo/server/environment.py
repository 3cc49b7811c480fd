"""Variables that libraries read as they are imported."""

import os

from vlm_demo.core.cgroups import cpu_quota, usable_cores
from vlm_demo.core.settings import Settings

_NO_TELEMETRY = {
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
}
# After each event, Gradio would go through the last 10,000 for a monitoring page that is closed.
_NO_STATISTICS = {"GRADIO_ANALYTICS_MAX_EVENTS": "1", "GRADIO_ANALYTICS_CACHE_FREQUENCY": "9" * 18}
_THREAD_COUNTS = ("OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")  # NumPy's and the tokenizers'


def prepare_environment(settings: Settings) -> None:
    os.environ.update(_NO_TELEMETRY, GRADIO_TEMP_DIR=str((settings.data_dir / "uploads").resolve()))
    os.environ.update(_NO_STATISTICS)
    if cpu_quota():
        for name in _THREAD_COUNTS:
            os.environ.setdefault(name, os.environ.get("OMP_NUM_THREADS") or str(usable_cores()))
    # Gradio calls its own server at start-up, which a company proxy would refuse.
    direct = [os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")]
    if direct != ["*"]:
        direct += ["localhost", "127.0.0.1", "::1", settings.host.strip("[]")]
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, direct))
