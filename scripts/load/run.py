"""One run: the same requests to a crowded server and, one at a time, to a fresh one."""

import sys
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import httpx

from scripts.load import server as servers
from scripts.load.api_user import ask_api
from scripts.load.orders import MODELS, CheckError, Order, Outcome, make_orders, make_warm_up
from scripts.load.page_user import Page
from scripts.load.report import Report
from scripts.load.server import Holdings, Server

HANG_S = 180
STOP_S = 10


class HangError(Exception):
    pass


class User:
    """With a login, cookies and, for the API's turn-taking, a loopback address of their own."""

    def __init__(self, url: str, number: int, redraws: bool) -> None:
        address = f"127.0.0.{number + 2}" if sys.platform == "linux" else None
        # No connection is kept, so that any still open at rest is the server's doing.
        limits = httpx.Limits(max_keepalive_connections=0)
        transport = httpx.HTTPTransport(local_address=address, limits=limits, verify=False)
        name, password = login = servers.login(number)
        self._http = httpx.Client(
            base_url=url, auth=login, transport=transport, trust_env=False, timeout=HANG_S
        )
        self._http.post("/login", data={"username": name, "password": password}).raise_for_status()
        self._number, self._redraws = number, redraws
        self._visits = 0
        self._page: Page | None = None

    @property
    def page(self) -> Page:
        if self._page is None:
            self._visits += 1
            self._page = Page(self._http, self._number, self._visits, self._redraws)
        return self._page

    def close_page(self) -> None:
        if self._page:
            self._page.close()
        self._page = None

    def ask(self, order: Order) -> Outcome:
        if order.route.startswith("API"):
            return ask_api(self._http, order)
        outcome = self.page.ask(order)
        if order.mishap == "disconnect":
            self.close_page()
        return outcome


class Crowd:
    """The users of one server, and what they were told."""

    def __init__(self, server: Server, users: int, report: Report, redraws: bool = True) -> None:
        self.server = server
        self.users = [User(server.url, number, redraws) for number in range(users)]
        self.outcomes: dict[str, Outcome] = {}
        self._report = report
        self._deadlines: dict[str, float] = {}

    def ask(self, lines: Iterable[list[Order]]) -> None:
        """The lines run side by side, and each asks in order."""
        threads = [threading.Thread(target=self._work, args=(o,), daemon=True) for o in lines]
        for thread in threads:
            thread.start()
        for thread in threads:
            while thread.is_alive():
                thread.join(0.2)
                now = time.monotonic()
                if late := [tag for tag, due in self._deadlines.copy().items() if due < now]:
                    raise HangError(f"{late} took over {HANG_S} s: {self.server.threads()}")
        for user in self.users:
            user.close_page()

    def ask_together(self, orders: list[Order]) -> Holdings:
        self.ask([o for o in orders if o.user == user] for user in range(len(self.users)))
        holdings, is_resting = self.server.at_rest()
        if not is_resting:
            raise HangError(f"the server works on with nobody waiting: {self.server.threads()}")
        return holdings

    def _work(self, orders: list[Order]) -> None:
        for order in orders:
            self._deadlines[order.tag] = time.monotonic() + HANG_S
            try:
                self.outcomes[order.tag] = self.users[order.user].ask(order)
            except Exception as error:
                check = error.check if isinstance(error, CheckError) else "error"
                self._report.fail(check, f"{order.tag} ({order.route} {order.mishap}): {error!r}")
                self.users[order.user].close_page()
            del self._deadlines[order.tag]
            if len(self.outcomes) % 25 == 0:
                print(f"{self.server.name}: {len(self.outcomes)} done", file=sys.stderr)


def run_load(folder: Path, users: int, requests: int, seed: int) -> Report:
    report, orders = Report(), make_orders(folder / "files", users, requests, seed)
    report.describe(orders)
    settings = {"memory_gb": servers.room_for_all_but_one_gb(), "cache_mb": servers.CACHE_MB}
    alone: dict[str, Outcome] = {}
    # One at a time is slow, so a long list is shared between two such servers.
    shares = [orders[::2], orders[1::2]] if requests > 100 else [orders]
    controls = [
        threading.Thread(
            target=_ask_alone, args=(folder / f"alone-{number}", users, share, alone, report)
        )
        for number, share in enumerate(shares, 1)
    ]
    for control in controls:
        control.start()
    try:
        with servers.start(folder / "crowded", users, **settings) as server:
            crowd = Crowd(server, users, report)
            try:
                _crowd(crowd, make_warm_up(folder / "files"), orders, report)
            except HangError as error:
                report.fail("hang", str(error))
            _stop(crowd, orders[0], report)
            report.read_log(server.log)
    finally:
        for control in controls:
            control.join()
    report.compare_answers(orders, crowd.outcomes, alone)
    return report


def _ask_alone(
    folder: Path, users: int, orders: list[Order], outcomes: dict[str, Outcome], report: Report
) -> None:
    """With no cache and no eviction, and nothing cut off."""
    whole = [replace(order, mishap="") if order.is_cut_off else order for order in orders]
    try:
        with servers.start(folder, users, cache_mb=0) as server:
            crowd = Crowd(server, users, report, redraws=False)
            crowd.ask([whole])
            outcomes.update(crowd.outcomes)
    except Exception as error:
        report.fail("error", f"on the server that answers one at a time: {error!r}")


def _crowd(crowd: Crowd, warm_up: list[Order], orders: list[Order], report: Report) -> None:
    crowd.ask([warm_up])
    first = len(orders) // 4
    early = crowd.ask_together(orders[:first])
    late = crowd.ask_together(orders[first:])
    report.compare_holdings(early, late, first)
    loaded = sum(map(crowd.users[0].page.is_loaded, MODELS))
    report.figures["Models used, loaded at the end"] = f"{len(MODELS)}, {loaded}"
    if loaded == len(MODELS):
        report.fail("error", "no model was ever unloaded")


def _stop(crowd: Crowd, sample: Order, report: Report) -> None:
    """With an answer under way."""
    question = {"role": "user", "content": sample.question}
    body = {"model": sample.model, "messages": [question], "max_tokens": 6000, "stream": True}
    with ExitStack() as stack:
        http = stack.enter_context(httpx.Client(auth=servers.login(0), trust_env=False))
        try:
            address = f"{crowd.server.url}/v1/chat/completions"
            stack.enter_context(http.stream("POST", address, json=body, timeout=HANG_S))
        except httpx.HTTPError as error:
            report.fail("error", f"the last request: {error!r}")
        report.judge_ending(*crowd.server.terminate(STOP_S), STOP_S)
