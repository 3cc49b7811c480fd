"""One user's requests to the API."""

import json
from contextlib import suppress

import httpx

from scripts.load.orders import CheckError, Order, Outcome, check_tags
from tests.support.api import file_part, image_part, user


def ask_api(http: httpx.Client, order: Order) -> Outcome:
    parts: list[object] = [order.question]
    if file := order.file:
        parts.insert(0, file_part(file) if file.suffix == ".pdf" else image_part(file.read_bytes()))
    body = {"model": order.model, "messages": [user(*parts)], "max_tokens": order.tokens}
    path = "/v1/chat/completions"
    if order.route == "API, streamed":
        with http.stream("POST", path, json={**body, "stream": True}) as response:
            return _refusal(response, order) or _read_stream(response, order)
    if order.route == "API, Reason":
        path, body = "/v1/reason", {**body, "summary_model": order.other_model}
    if order.is_cut_off:
        with suppress(httpx.ReadTimeout):
            http.post(path, json=body, timeout=httpx.Timeout(None, read=order.patience))
        return Outcome()
    response = http.post(path, json=body)
    if refusal := _refusal(response, order):
        return refusal
    check_tags(order.user, response.text)
    reply = response.json()
    if order.route == "API, Reason":
        steps = [step["content"] for step in reply["chains"][0]["steps"]]
        return Outcome([reply["direct"], "\n".join(steps), reply["summary"]])
    return Outcome([reply["choices"][0]["message"]["content"]])


def _refusal(response: httpx.Response, order: Order) -> Outcome | None:
    if response.status_code == 200:
        return None
    check_tags(order.user, response.read().decode())
    if response.status_code != 400:
        raise CheckError("error", f"status {response.status_code}: {response.text}")
    return Outcome(refusal=response.json()["error"]["message"])


def _read_stream(response: httpx.Response, order: Order) -> Outcome:
    text = ""
    for line in response.iter_lines():
        check_tags(order.user, line)
        if line == "data: [DONE]":
            return Outcome([text])
        if line.startswith("data:"):
            chunk = json.loads(line.removeprefix("data:"))
            if "error" in chunk:
                raise CheckError("error", line)
            text += chunk["choices"][0]["delta"].get("content") or ""
            if order.is_cut_off and len(text) >= 8:
                return Outcome([text])
    raise CheckError("error", "the stream broke off")
