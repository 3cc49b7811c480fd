"""POST /v1/extract."""

from contextlib import ExitStack

from vlm_demo.api.chat import sampled_options, served
from vlm_demo.api.endpoint import Work
from vlm_demo.api.replies import ApiError, ExtractReply, Usage
from vlm_demo.api.shapes import ExtractRequest, Json
from vlm_demo.api.uploads import Uploads
from vlm_demo.core.errors import InputError
from vlm_demo.prompt.verbatim import Said
from vlm_demo.runtime import Runtime
from vlm_demo.tasks.extract.fields import Field, parse_fields
from vlm_demo.tasks.extract.schema import from_schema, nested
from vlm_demo.tasks.extract.task import extract
from vlm_demo.tasks.streams import Action, result_of
from vlm_demo.tasks.workspace import Cancelled, Workspace


def start_extract(runtime: Runtime, data: Json, action: Action) -> Work:
    body, settings = ExtractRequest.checked(data), runtime.settings
    model = runtime.pool.default_model() if body.model is None else served(runtime, body.model)
    fields, uploads = _fields_of(body), Uploads(settings, action)
    message, options = uploads.question(body.messages, sampled_options(settings, body))
    if not message.files:
        raise ApiError("The user's message has no file to read the fields from.", "messages")
    if any(uploads.details):
        options = uploads.with_detail(options, runtime.pool.backend(model).spec.default_detail)
    with ExitStack() as stack:
        space = stack.enter_context(Workspace(runtime.chat, settings.data_dir, action))
        space.check([Said("system", (options.system,)), message])
        attachments = message.with_files(space.receive).files
        files = stack.pop_all()

    def finish() -> ExtractReply:
        with files:
            given = options, space.passwords, action, "\n".join(message.texts).strip()
            found = result_of(extract(space.chat, model, attachments, fields, *given))
        if found is None:
            raise Cancelled
        reply = {
            "model": model,
            "values": nested(fields, found.values),
            "details": found.details,
            "pages": [{"file": file, "page": page} for file, page in found.pages],
            "notes": found.notes,
            "usage": Usage.of(found.usage.prompt_tokens, found.usage.completion_tokens),
        }
        return ExtractReply.model_validate(reply)

    return finish


def _fields_of(body: ExtractRequest) -> tuple[Field, ...]:
    if (body.fields is None) == (body.definition is None):
        raise ApiError("Give either fields or schema.", "fields")
    try:
        return from_schema(body.definition) if body.fields is None else parse_fields(body.fields)
    except InputError as error:
        raise ApiError(str(error), "schema" if body.fields is None else "fields") from None
