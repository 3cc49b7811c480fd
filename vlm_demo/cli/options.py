"""Flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from vlm_demo.core.options import Detail
from vlm_demo.core.settings import DtypeName, EngineName, QuantizeName, load_settings

Debug = Annotated[bool, Option("--debug", help="Show a traceback on failure.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Pages = Annotated[str | None, Option(metavar="1,3-5", help="Pages to read, from 1.")]
Password = Annotated[
    str | None, Option(envvar="VLM_DEMO_PASSWORD", help="Password of a locked PDF.")
]

# Named as in Settings. A flag that is not given stays None, which lets its variable apply.
Flags = dict[str, Any]
CATALOG: Flags = {
    "catalog": Annotated[Path | None, Option(help="TOML file that adds named models.")],
}
MODEL: Flags = {
    "model": Annotated[
        str | None, Option(help="Catalog name, Hub id or folder. Default: suits the hardware.")
    ],
    **CATALOG,
    "adapter": Annotated[str | None, Option(help="LoRA for the model: a Hub id or folder.")],
    "server": Annotated[
        str | None,
        Option(metavar="URL", help="OpenAI-compatible server; --model is then its name there."),
    ],
    "engine": Annotated[
        EngineName | None,
        Option(help="reference is model.generate. auto is fast where it passes a probe."),
    ],
    "device": Annotated[str | None, Option(help="auto, cpu, mps, cuda or cuda:N.")],
    "dtype": Annotated[DtypeName | None, Option(help="auto suits the device.")],
    "quantize": Annotated[
        QuantizeName | None,
        Option(help="auto is int8 on a CPU, unless --dtype is given."),
    ],
    "detail": Annotated[
        Detail | None, Option(help="Pixel budget. Default: high on a GPU, medium on a CPU.")
    ],
    "max_tokens": Annotated[int | None, Option(help="Longest answer. Default: 512.")],
    "temperature": Annotated[float | None, Option(help="0, the default, is greedy.")],
    "top_p": Annotated[float | None, Option(help="Nucleus sampling, from 0 to 1. Default: 1.")],
    "seed": Annotated[int | None, Option(help="Makes sampling repeatable.")],
    "system": Annotated[str | None, Option(help="System prompt.")],
    "pictures_only": Annotated[
        bool | None, Option("--pictures-only", help="Do not send a PDF's text layer.")
    ],
    "trust_remote_code": Annotated[
        bool | None, Option("--trust-remote-code", help="Let a checkpoint run its own code.")
    ],
}
REASON: Flags = {
    "summary_model": Annotated[str | None, Option(help="The summariser. Default: the model.")],
    "prompts": Annotated[
        Path | None, Option(help="TOML file with the reasoner's and summariser's prompts.")
    ],
}


def with_settings(flags: Flags) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command these flags and `--debug`, and hand it the result as `settings`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(debug: bool, **arguments: Any) -> None:
            given = {name: arguments.pop(name) for name in flags}
            if isinstance(given.get("model"), str):
                given["model"] = (given["model"],)  # a folder's name may hold a comma
            command(settings=load_settings(**given), **arguments)

        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters = [
            *(p for p in inspect.signature(command).parameters.values() if p.name != "settings"),
            *(inspect.Parameter(n, keyword, default=None, annotation=a) for n, a in flags.items()),
            inspect.Parameter("debug", keyword, default=False, annotation=Debug),
        ]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate
