import os
from unittest.mock import patch

import gradio as gr

from vlm_demo.core.settings import load_settings
from vlm_demo.server.process import prepare_environment


def test_gradio_keeps_no_statistics_on_events():
    with patch.dict(os.environ):
        prepare_environment(load_settings())
        queue = gr.Blocks().queue()._queue
    queue.events_recorded = 1_000_000
    event = {"function": "send", "status": "success", "process_time": 1.0}
    assert queue.compute_analytics_summary([event]) == {"functions": {}}
    assert queue.ANALYTICS_MAX_EVENTS == 1
