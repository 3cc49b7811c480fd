"""The login page. It stands alone, so that none of Gradio's files need be open."""

import base64

import jinja2
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response

from vlm_demo.core.settings import Settings
from vlm_demo.server.access.bodies import bounded_body, replay
from vlm_demo.server.access.credentials import Credentials
from vlm_demo.server.access.headers import cookie
from vlm_demo.server.access.refusals import RefusedError
from vlm_demo.server.access.tickets import LIFETIME_S, Tickets
from vlm_demo.ui.assets import ASSETS

_FORM_BYTES = 16_384
_UNCACHED = {"cache-control": "no-store"}


class Login:
    def __init__(self, settings: Settings, credentials: Credentials) -> None:
        self._credentials = credentials
        self._tickets = Tickets(settings.data_dir / "logins", credentials.passwords)
        self._template = jinja2.Environment(autoescape=True).from_string(
            (ASSETS / "login.html").read_text("utf-8"),
            {
                "title": settings.title,
                "has_users": credentials.has_users,
                "icon": base64.b64encode((ASSETS / "favicon.svg").read_bytes()).decode(),
            },
        )

    def user_of(self, request: Request) -> str | None:
        return self._tickets.user_of(self._ticket(request))

    def page(self, request: Request, status: int = 200, **shown: object) -> Response:
        html = self._template.render(
            home=_home(request),
            framed=request.headers.get("sec-fetch-dest") == "iframe",
            theme=request.query_params.get("__theme"),
            **shown,
        )
        return HTMLResponse(html, status, _UNCACHED)

    async def log_in(self, request: Request) -> Response:
        if request.method != "POST":
            if self.user_of(request) is not None:
                return RedirectResponse(_home(request) + _theme(request, "?"), 303)
            return self.page(request, cookie_lost="accepted" in request.query_params)
        from_browser = "text/html" in request.headers.get("accept", "")
        name, password = await _fields(request)
        try:
            user = self._credentials.check_login(request, name, password)
        except RefusedError as refusal:
            if not from_browser:
                raise
            return self.page(request, refusal.status, problem=str(refusal), user=name)
        # The browser comes back here, which shows whether it kept the cookie.
        back = f"{_home(request)}login?accepted{_theme(request, '&')}"
        response = RedirectResponse(back, 303) if from_browser else JSONResponse({"success": True})
        return self._with_ticket(request, response, self._tickets.issue(user), LIFETIME_S)

    def log_out(self, request: Request) -> Response:
        self._tickets.withdraw(self._ticket(request))
        return self._with_ticket(request, RedirectResponse(_home(request), 303), "", 0)

    def _ticket(self, request: Request) -> str:
        return request.cookies.get(self._tickets.cookie, "")

    def _with_ticket(self, request: Request, response: Response, ticket: str, age: int) -> Response:
        response.headers.append("set-cookie", cookie(request, self._tickets.cookie, ticket, age))
        response.headers.update(_UNCACHED)
        return response


async def _fields(request: Request) -> tuple[str, str]:
    body = await bounded_body(request, _FORM_BYTES, "That is too long for a login.")
    try:
        form = await Request(request.scope, replay(body, request.receive)).form(max_files=0)
    except (MultiPartException, HTTPException, ValueError) as error:
        raise RefusedError(400, "Send username and password as form fields.") from error
    return str(form.get("username", "")), str(form.get("password", ""))


def _home(request: Request) -> str:
    """Relative unless the operator gave a path, since a proxy may have added one."""
    return f"{request.scope.get('root_path') or '.'}/"


def _theme(request: Request, joiner: str) -> str:
    theme = request.query_params.get("__theme")
    return f"{joiner}__theme={theme}" if theme in ("light", "dark") else ""
