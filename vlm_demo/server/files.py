"""Takes uploads and serves files, each in its holder's own folder.

Gradio's routes would give everyone's files to anyone, and fetch web addresses on request.
"""

import hashlib
import mimetypes
import secrets
import shutil
from collections.abc import AsyncIterator
from pathlib import Path

from starlette.concurrency import run_in_threadpool
from starlette.formparsers import MultiPartException
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response

from vlm_demo.core.limits import Limits
from vlm_demo.media.disk import cause_of
from vlm_demo.server.cleanup import Cleanup
from vlm_demo.server.http import RefusedError, bounded_chunks, media_type
from vlm_demo.ui.gradio_internals import GradioMultiPartParser, strip_invalid_filename_characters
from vlm_demo.ui.identity import HELD_FOLDERS, RECEIVED, UNLISTED

_FRAMING_BYTES = 1_000_000  # the names and boundaries between files
_LONGEST_NAME_BYTES = 200
_SHOWN = {"image/png", "image/jpeg", "image/gif", "image/webp", "image/avif", "image/bmp"}
_INERT = {
    "content-security-policy": "default-src 'none'; sandbox",
    "cache-control": "private, no-cache",  # the browser asks again, so logging out closes the file
}


class VisitorFiles:
    def __init__(self, root: Path, limits: Limits, cleanup: Cleanup) -> None:
        self._root = root
        self._limits = limits
        self._cleanup = cleanup

    def check(self, name: str, holder: str) -> Path:
        """The file that `name` means, if `holder` may have it. It need not exist."""
        try:
            if Path(name).is_absolute():
                path = Path(name).resolve()
                match path.relative_to(self._root).parts:
                    case (kind, owner, _, *_) if kind in HELD_FOLDERS:
                        if owner in (holder, UNLISTED):
                            return path
                    case (digest, _) if len(digest) == 64:  # Gradio's copy of an example
                        return path
        except (ValueError, OSError):
            pass
        raise RefusedError(403, "That is not one of your files; add it again.")

    def send(self, name: str, holder: str) -> Response:
        path = self.check(name, holder)
        try:
            found = path.is_file()
        except OSError:
            found = False
        if not found:
            raise RefusedError(404, "That file is no longer available.")
        if (kind := mimetypes.guess_type(path)[0]) in _SHOWN:
            return FileResponse(path, headers=_INERT, media_type=kind)
        return FileResponse(path, 200, _INERT, "application/octet-stream", filename=path.name)

    async def receive(self, request: Request, holder: str) -> Response:
        if media_type(request) != "multipart/form-data":
            raise RefusedError(415, "Send files as multipart/form-data.")
        folder = self._root / RECEIVED / holder
        arriving = self._root / RECEIVED / f"partial-{secrets.token_hex(16)}" / "files"
        try:
            arriving.mkdir(parents=True)
            return JSONResponse([str(path) for path in await self._keep(request, arriving, folder)])
        except MultiPartException as error:
            if "File size" not in error.message:
                raise RefusedError(400, f"The upload is not valid: {error.message}") from error
            limit = f"{self._limits.file_mb:g} MB"
            raise RefusedError(413, f"A file is over the limit of {limit}.") from error
        except OSError as error:
            raise RefusedError(507, f"The upload was not stored ({cause_of(error)}).") from error
        finally:
            shutil.rmtree(arriving.parent, ignore_errors=True)

    async def _keep(self, request: Request, arriving: Path, folder: Path) -> list[Path]:
        parser = GradioMultiPartParser(
            request.headers,
            self._chunks(request),
            max_fields=0,  # they would pile up in memory
            upload_dir=arriving,
            max_file_size=self._limits.file_bytes,
        )
        # A holder's second copy of a file gets the same path, which is how the page knows it.
        salt = secrets.token_hex(16) if folder.name == UNLISTED else folder.name
        paths = []
        for upload in (await parser.parse()).getlist("files"):
            upload.file.close()
            digest = hashlib.sha256(salt.encode() + upload.sha.digest()).hexdigest()[:32]
            paths.append(folder / digest / _safe_name(upload.filename))
            paths[-1].parent.mkdir(parents=True, exist_ok=True)
            Path(upload.file.name).replace(paths[-1])
        return paths

    async def _chunks(self, request: Request) -> AsyncIterator[bytes]:
        limits = self._limits
        most = limits.files * limits.file_bytes + _FRAMING_BYTES
        advice = f"That is over the limit of {limits.files} files of {limits.file_mb:g} MB each."
        if most > limits.disk_bytes // 2:  # the file store takes a copy
            most = limits.disk_bytes // 2
            advice = f"That is over the limit of {most / 1e6:,g} MB for files added together."
        received = 0
        async for chunk in bounded_chunks(request, most, advice):
            received += len(chunk)
            if self._cleanup.is_full_after(2 * len(chunk)):
                await run_in_threadpool(self._cleanup.tidy)
                if not self._cleanup.has_room_for(received):  # files in use are never removed
                    raise RefusedError(507, "The server has no room for more files; try later.")
            yield chunk


def _safe_name(given: str | None) -> str:
    name = strip_invalid_filename_characters(Path(given or "").name, _LONGEST_NAME_BYTES)
    return name if name.strip(".") else "file"
