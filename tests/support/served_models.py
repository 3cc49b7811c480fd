"""Stand-ins for vLLM and Ollama, which count a prompt and treat a long one as those do."""

import math

from tests.support.fake_server import Whole, delta, picture_of


def parts_of(body):
    for message in body["messages"]:
        content = message["content"]
        yield from [{"text": content}] if isinstance(content, str) else content


def cost(part, picture_tokens):
    return len(part["text"].split()) if "text" in part else picture_tokens(picture_of(part).size)


def reads(parts, picture_tokens):
    """A stream whose answer is the number of pictures that were read."""
    usage = {"prompt_tokens": sum(cost(p, picture_tokens) for p in parts), "completion_tokens": 1}
    pictures = sum("image_url" in part for part in parts)
    return [delta(str(pictures), finish="stop"), {"choices": [], "usage": usage}, "[DONE]"]


def as_vllm(server, context, picture_tokens, **listed):
    def reply(body):
        parts = list(parts_of(body))
        if sum(cost(part, picture_tokens) for part in parts) < context:
            return reads(parts, picture_tokens)
        said = f"This model's maximum context length is {context} tokens. Please reduce the length."
        return Whole(400, {"error": {"message": said, "code": 400}})

    row = {"id": "big", "owned_by": "vllm", "max_model_len": context, **listed}
    server.listing, server.replies = Whole(200, {"data": [row]}), [reply]


def qwen_on_ollama(size):
    """Whole squares of 28 pixels, and at least 1,024 of them."""
    grid = [round(n / 28) for n in size]
    if math.prod(grid) < 1024:
        grid = [math.ceil(n * math.sqrt(1024 / math.prod(size))) for n in size]
    return grid[0] * 28, grid[1] * 28


def as_ollama(server, context, name="mine:latest", owner="library", native=True, parameters=""):
    """Each part is a message, and messages go from the front until the rest fit."""
    loaded = []

    def reply(body):
        parts = list(parts_of(body))
        while len(parts) > 1 and sum(cost(part, lambda _: 768) for part in parts) > context:
            parts.pop(0)
        return reads(parts, lambda size: math.prod(qwen_on_ollama(size)) // 28**2)

    def load(body):
        loaded[:] = [{"name": body["model"], "model": body["model"], "context_length": context}]
        return Whole(200, {"done": True, "done_reason": "load"})

    facts = {"general.architecture": "qwen25vl", "qwen25vl.context_length": 128_000}
    server.listing = Whole(200, {"data": [{"id": name, "owned_by": owner}]})
    server.replies = [reply]
    if native:
        server.routes = {
            "/api/ps": lambda _: Whole(200, {"models": loaded}),
            "/api/show": lambda _: Whole(200, {"model_info": facts, "parameters": parameters}),
            "/api/generate": load,
        }
