"""`vlm-demo serve`: the page and its routes on one port."""

import threading
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from vlm_demo.cli.options import MODEL, REASON, with_settings
from vlm_demo.cli.output import complain, tell
from vlm_demo.core.errors import VlmDemoError
from vlm_demo.core.imports import lasting
from vlm_demo.core.settings import Settings
from vlm_demo.server.process import StopSignals, prepare_environment, tracebacks_without_messages
from vlm_demo.server.startup_checks import check_address, claim_data_folder

if TYPE_CHECKING:
    from vlm_demo.runtime import Runtime

FLAGS = {
    "host": Annotated[str | None, Option(help="Address to listen on. Default: 127.0.0.1.")],
    "port": Annotated[int | None, Option(help="Default: 7860.")],
    "root_path": Annotated[
        str | None, Option(metavar="/PATH", help="Where a reverse proxy shows the page.")
    ],
    "auth": Annotated[
        list[str] | None,
        Option(metavar="USER:PASSWORD", help="Ask for a login; repeat for more users."),
    ],
    "api_key": Annotated[
        str | None, Option(help="Key for the API. With no --auth, the page asks for it too.")
    ],
    "data_dir": Annotated[Path | None, Option(help="Folder for saved work, uploads and caches.")],
    **MODEL,
    **REASON,
    "model": Annotated[
        list[str] | None,
        Option(help="Offer only this model; repeat for more. The first loads now."),
    ],
}


@with_settings(FLAGS)
def serve(settings: Settings) -> None:
    """Serve the page and the API. The model options become its defaults.

    \b
    Example:
      vlm-demo serve --model qwen2-vl-2b --model llava-1.5-7b
    """
    check_address(settings.host, settings.port)
    with claim_data_folder(settings.data_dir), StopSignals() as stop, tracebacks_without_messages():
        prepare_environment(settings)
        if not (settings.is_loopback or settings.has_login):
            tell(
                f"Warning: there is no login, so anyone who can reach {settings.host}:"
                f"{settings.port} can use this server. Add --auth or --api-key."
            )
        _run(settings, stop)


def _run(settings: Settings, stop: StopSignals) -> None:
    with lasting():
        from vlm_demo.api.routes import api_routes
        from vlm_demo.runtime import Runtime
        from vlm_demo.server.launch import close_page, launch_page

    with Runtime(settings, keep_copies=True) as runtime:
        for note in runtime.pool.hardware.notes:
            tell(note)
        if zero_gpu := runtime.pool.zero_gpu:
            for name in runtime.offered_models:
                if not runtime.pool.is_remote(name):
                    tell(f"Loading {name}")
                    zero_gpu.load_here(name)
        elif settings.model:
            runtime.pool.find(settings.model[0])
        with nullcontext() if zero_gpu else lasting():
            page = launch_page(runtime, api_routes(runtime))
        try:
            tell(f"vlm-demo is at {page.local_url} (Ctrl+C stops it)")
            if settings.model and not zero_gpu:
                runtime.pool.backend(settings.model[0])  # one that cannot open stops the command
                threading.Thread(target=_preload, args=(runtime, stop), daemon=True).start()
            stop.wait()
            tell("Stopping")
        finally:
            close_page(page)


def _preload(runtime: "Runtime", stop: StopSignals) -> None:
    name = runtime.settings.model[0]
    tell(f"Loading {name}")
    try:
        for _ in runtime.pool.load(name):
            pass
    except VlmDemoError as error:
        if not stop.asked:
            complain(str(error))
    else:
        if runtime.pool.status(name).loaded and not stop.asked:
            tell(f"{name} is ready")
