"""One user's open page: sends the events that a browser would, as the page's config lists them."""

import html
import json
import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import httpx

from scripts.load.orders import CheckError, Order, Outcome, check_tags

Json = dict[str, Any]
# The model's own text, without the confidence and evidence that may follow it.
_COPY = re.compile(r'"copy" data-id="" data-value="([^"]*?)(?:"|&#10;&#10;(?:High|Low) confidence)')
_PROBLEM = re.compile(r'<p class="problem" role="alert">(.*?)</p>')


class _HungUp(Exception):
    pass


class Page:
    def __init__(self, http: httpx.Client, user: int, visit: int, redraws: bool) -> None:
        """Without `redraws`, the events that only update the side panels are left out."""
        self._redraws = redraws
        self._http, self._user = http, user
        self._session = f"visit-{visit}"  # other users pick the same, which must not matter
        config = http.get("/config").raise_for_status().json()
        self._events: list[Json] = config["dependencies"]
        self._props = {part["id"]: part["props"] for part in config["components"]}
        self._ids = {props.get("elem_id"): index for index, props in self._props.items()}
        self._values = {index: props.get("value") for index, props in self._props.items()}
        self._open = ExitStack()
        self._open.enter_context(http.stream("GET", f"/gradio_api/heartbeat/{self._session}"))
        for event in self._events:
            if redraws and any(kind == "load" for _, kind in event["targets"]):
                self._fire(event)

    def close(self) -> None:
        self._open.close()

    def is_loaded(self, model: str) -> bool:
        picker = self._ids["chat-model"]
        self._values[picker] = model
        event = next(e for e in self._on(picker, "change") if e["inputs"] == [picker])
        self._fire(event)
        return "Loaded on" in self._values[event["outputs"][0]]

    def ask(self, order: Order) -> Outcome:
        tab = order.route.removeprefix("Page, ").lower()
        self._start_new(tab)
        self._choose(order)
        files = [self._upload(tab, order)] if order.file else []
        try:
            self._send(tab, order, order.question, files)
        except _HungUp:
            return Outcome()
        if order.follows_up:
            self._send(tab, order, f"And then? {order.tag}", [])
        if refusal := _PROBLEM.search(self._values[self._ids[f"{tab}-notice"]] or ""):
            return Outcome(refusal=html.unescape(refusal[1]))
        return _read_log(self._values[self._ids[f"{tab}-log"]], order)

    def _start_new(self, tab: str) -> None:
        for index, props in self._props.items():
            if str(props.get("value")).startswith("New "):
                for event in self._on(index, "click"):
                    if self._ids[f"{tab}-log"] in event["outputs"]:
                        self._fire(event)

    def _choose(self, order: Order) -> None:
        for name in ("chat-model", "reason-model", "compare-model-a"):
            self._values[self._ids[name]] = order.model
        for name in ("reason-summariser", "compare-model-b"):
            self._values[self._ids[name]] = order.other_model
        for index, props in self._props.items():
            if props.get("label") == "Length":
                self._values[index] = order.tokens

    def _upload(self, tab: str, order: Order) -> Json:
        assert order.file
        form = {"files": (order.file.name, order.file.read_bytes())}
        [path] = self._http.post("/gradio_api/upload", files=form).raise_for_status().json()
        file = {"path": path, "meta": {"_type": "gradio.FileData"}}
        box, panel = self._ids[f"{tab}-input"], self._ids[f"{tab}-files"]
        self._values[box] = {"text": "", "files": [file]}
        opens = next(e for e in self._events if (e["inputs"], e["outputs"]) == ([box], [panel]))
        if self._redraws:
            self._fire(opens)
        return file

    def _send(self, tab: str, order: Order, text: str, files: list[Json]) -> None:
        box = self._ids[f"{tab}-input"]
        [submit] = self._on(box, "submit")
        self._values[submit["outputs"][0]] = {"text": text, "files": files}
        stops = self._on(box, "stop")

        def interrupt(line: str) -> None:
            if order.is_cut_off and "Writing" in line:
                if order.mishap == "disconnect":
                    raise _HungUp
                while stops:
                    self._fire(stops.pop())

        self._fire(submit, interrupt)

    def _on(self, index: int, kind: str) -> list[Json]:
        return [event for event in self._events if [index, kind] in event["targets"]]

    def _fire(self, event: Json, watch: Callable[[str], None] = lambda line: None) -> None:
        if event["backend_fn"]:
            data = [self._values[index] for index in event["inputs"]]
            body = {"fn_index": event["id"], "data": data, "session_hash": self._session}
            if event["queue"]:
                joined = self._http.post("/gradio_api/queue/join", json=body).raise_for_status()
                self._follow(event, joined.json()["event_id"], watch)
            else:
                self._http.post("/gradio_api/run/predict", json=body).raise_for_status()
        for later in self._events:
            if later["trigger_after"] == event["id"] and (self._redraws or not event["backend_fn"]):
                self._fire(later, watch)

    def _follow(self, event: Json, event_id: str, watch: Callable[[str], None]) -> None:
        finished = False
        address = f"/gradio_api/queue/data?session_hash={self._session}"
        with self._http.stream("GET", address) as stream:
            for line in stream.raise_for_status().iter_lines():
                check_tags(self._user, line)
                watch(line)
                message = json.loads(line.removeprefix("data:")) if line else {}
                if message.get("success") is False:
                    raise CheckError("error", f"an event failed: {line[:300]}")
                if message.get("msg") == "process_completed" and message["event_id"] == event_id:
                    finished = True
                    self._apply(event["outputs"], message["output"]["data"])
        if not finished:
            raise CheckError("error", "an event's stream broke off")

    def _apply(self, outputs: list[int], data: list[Any]) -> None:
        for index, value in zip(outputs, data, strict=False):
            if isinstance(value, dict) and value.get("__type__") == "update":
                value = value.get("value", self._values[index])
            self._values[index] = value


def _read_log(log: str | list[Json], order: Order) -> Outcome:
    if not isinstance(log, str):
        log = "".join(part["text"] for message in log for part in message["content"])
    if order.question not in log:
        raise CheckError("wrong answer", "the page does not show the question")
    if order.mishap == "stop" and "ended-cancelled" not in log:
        raise CheckError("error", "Stop did not stop the answer")
    if problem := _PROBLEM.search(log):
        raise CheckError("error", problem[1])
    replies = [_COPY.search(reply) for reply in log.split('<div class="reply">')[1:]]
    return Outcome([html.unescape(reply[1]) if reply else "" for reply in replies])
