"""A stream's updates, as they leave the server for the browser."""

import json

import gradio as gr
import httpx2

from tests.support.server import free_port
from vlm_demo.ui.gradio_internals import WholeUpdates


def test_an_update_is_replaced_and_never_edited_while_text_still_grows():
    def stream():
        yield "", gr.skip()
        yield "One", gr.update(visible=True)
        yield "One two", gr.skip()
        yield "One two three", gr.skip()

    with WholeUpdates(analytics_enabled=False) as page:
        stop = gr.Button("Stop", visible=False)
        stop.click(stream, None, [gr.HTML(), stop])
    _, url, _ = page.launch(server_port=free_port(), prevent_thread_lock=True, quiet=True)
    try:
        with httpx2.Client(base_url=f"{url}gradio_api/queue/", trust_env=False) as client:
            client.post("join", json={"data": [], "fn_index": 0, "session_hash": "a"})
            lines = client.get("data", params={"session_hash": "a"}).text.splitlines()
    finally:
        page.close()

    messages = [json.loads(line.removeprefix("data: ")) for line in lines if line]
    texts, buttons = zip(*(m["output"]["data"] for m in messages if "output" in m), strict=True)
    assert texts[2] == [["append", [], " two"]]
    shown = [["replace", [], gr.update(visible=True)]]
    assert buttons == (gr.skip(), shown, [["replace", [], gr.skip()]], [], gr.skip())
