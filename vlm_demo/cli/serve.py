"""`vlm-demo serve`: the page and its routes on one port."""

import errno
import os
import signal
import socket
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from vlm_demo.cli.options import MODEL, REASON, with_settings
from vlm_demo.cli.output import complain, tell
from vlm_demo.core.errors import InputError, VlmDemoError
from vlm_demo.core.settings import Settings

if TYPE_CHECKING:
    from vlm_demo.runtime import Runtime

_TIDY_EVERY_S = 3600
_FLAGS = {
    "host": Annotated[str | None, Option(help="Address to listen on. Default: 127.0.0.1.")],
    "port": Annotated[int | None, Option(help="Default: 7860.")],
    "data_dir": Annotated[Path | None, Option(help="Folder for uploads and caches.")],
    **MODEL,
    **REASON,
    "model": Annotated[
        list[str] | None,
        Option(help="Offer only this model; repeat for more. The first loads now."),
    ],
}


@with_settings(_FLAGS)
def serve(settings: Settings) -> None:
    """Serve the page. The model options become its defaults.

    \b
    Example:
      vlm-demo serve --model qwen2-vl-2b --model llava-1.5-7b
    """
    _check_address(settings.host, settings.port)
    _prepare_gradio(settings)
    from vlm_demo.api.routes import api_routes
    from vlm_demo.runtime import Runtime
    from vlm_demo.ui.launch import launch_page, remove_old_files

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with Runtime(settings, keep_copies=True) as runtime:
        for note in runtime.pool.hardware.notes:
            tell(note)
        if settings.model:
            runtime.pool.backend(settings.model[0])  # a wrong name should stop the command
            threading.Thread(target=_preload, args=(runtime,), daemon=True).start()
        page = launch_page(runtime, api_routes(runtime))
        try:
            tell(f"vlm-demo is at {page.local_url} (Ctrl+C stops it)")
            while True:
                remove_old_files(runtime)
                threading.Event().wait(_TIDY_EVERY_S)
        except KeyboardInterrupt:
            tell("Stopping")
        finally:
            page.close(verbose=False)


def _preload(runtime: "Runtime") -> None:
    name = runtime.settings.model[0]
    tell(f"Loading {name}")
    try:
        for _ in runtime.pool.load(name):
            pass
    except VlmDemoError as error:
        complain(str(error))
    else:
        if runtime.pool.status(name).loaded:
            tell(f"{name} is ready")


def _check_address(host: str, port: int) -> None:
    """Fail now, not after the seconds that importing torch takes."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), port), family=family).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise VlmDemoError(f"Port {port} is in use: choose another with --port.") from error
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}.") from error


def _prepare_gradio(settings: Settings) -> None:
    """Gradio reads these variables as it is imported."""
    uploads = (settings.data_dir / "uploads").resolve()
    try:
        uploads.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        cause = f"{settings.data_dir} cannot be the data folder: {error.strerror}."
        raise InputError(cause) from error
    os.environ["GRADIO_TEMP_DIR"] = str(uploads)
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    # Gradio calls its own server at start-up, which a company proxy would refuse.
    direct = [os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")]
    if direct != ["*"]:
        direct += ["localhost", "127.0.0.1", "::1", settings.host.strip("[]")]
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, direct))
