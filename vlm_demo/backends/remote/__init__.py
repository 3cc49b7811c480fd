"""Models on any OpenAI-compatible server, by name. Nothing here imports torch."""

import re
import threading

from vlm_demo.backends.contract import ModelStatus, Stream
from vlm_demo.backends.families import traits_named
from vlm_demo.backends.remote.address import Address
from vlm_demo.backends.remote.backend import RemoteBackend
from vlm_demo.backends.remote.server import KEY_VARIABLE, Listed, Server, load_server_settings
from vlm_demo.backends.stream import EventStream
from vlm_demo.core.catalog import Catalog, ModelEntry
from vlm_demo.core.errors import InputError, UnusableModelError
from vlm_demo.core.limits import Limits


class RemoteModels:
    """`url` is the server for every name that the catalog gives no server of its own."""

    def __init__(self, catalog: Catalog, url: str | None, limits: Limits) -> None:
        self._catalog = catalog
        self._limits = limits
        self._settings = load_server_settings()
        self._lock = threading.Lock()
        self._servers: dict[Address, Server] = {}
        self._backends: dict[str, RemoteBackend] = {}
        self._main = None if url is None else Address.parse(url, KEY_VARIABLE)
        for entry in catalog.added:
            if entry.server is not None:
                self._address(entry)  # a bad entry should stop the command, not a visitor

    def listed(self) -> list[str]:
        """The names on the main server, which is asked the first time."""
        return list(self._server(self._main).models()) if self._main else []

    def entry(self, name: str) -> ModelEntry:
        """With the server's host in place of its address. Never touches the network."""
        known = self._catalog.resolve(name)
        source = name if known.server is None else known.source
        opened = self._backends.get(name)
        traits = opened.traits if opened else traits_named(known.family, source)
        family = traits.title or known.family
        changes = {"server": self._address(known).host, "source": source, "family": family}
        return known.model_copy(update={**changes, "download_gb": None})

    def status(self, name: str) -> ModelStatus:
        """A server's model counts as loaded once the server has been reached."""
        entry, backend = self.entry(name), self._backends.get(name)
        return ModelStatus(
            entry=entry,
            downloaded=False,
            loaded=backend is not None,
            fits=None,
            memory_gb=None,
            device=entry.server or "",
            dtype="",
            attention="",
            notes=backend.notes if backend else (),
            engine="server",
        )

    def load(self, name: str) -> Stream:
        """There is nothing to do but reach the server."""
        self.backend(name)
        return EventStream.finished()

    def backend(self, name: str) -> RemoteBackend:
        if name not in self._backends:
            known, entry = self._catalog.resolve(name), self.entry(name)
            server = self._server(self._address(known))
            variable, address = known.server_key_env, server.address
            if known.server and variable and not address.authorization.startswith("Bearer"):
                needed = f"the key for {address.host} in {variable}"
                raise UnusableModelError(f"{known.name} needs {needed}, which is not set.")
            listed = server.models()
            # A catalog's short name also finds the checkpoint that it stands for.
            names = (entry.source, known.source, f"{entry.source}:latest")
            model = next((listed[each] for each in names if each in listed), Listed(entry.source))
            self._backends.setdefault(name, RemoteBackend(known, server, model, self._limits))
        return self._backends[name]

    def counterpart(self, name: str) -> RemoteBackend:
        """The main server's copy of a local model: the one so named, or else its only one."""
        assert self._main
        server, known = self._server(self._main), self._catalog.resolve(name)
        listed = server.models() or {name: Listed(name)}
        only = next(iter(listed.values())) if len(listed) == 1 else None
        if not (model := listed.get(name) or listed.get(known.source) or only):
            host = server.address.host
            raise UnusableModelError(f"The server at {host} has no {name}: {server.offer()}.")
        named = known.model_copy(update={"name": model.name})
        return RemoteBackend(named, server, model, self._limits)

    def close(self) -> None:
        with self._lock:
            for server in self._servers.values():
                server.close()

    def _server(self, address: Address) -> Server:
        with self._lock:
            if address not in self._servers:
                self._servers[address] = Server(address, self._settings, self._limits)
            return self._servers[address]

    def _address(self, entry: ModelEntry) -> Address:
        if entry.server is None:
            assert self._main
            return self._main
        variable = entry.server_key_env
        try:
            # Capitals only, so that a key pasted here by mistake is not shown as a name.
            if variable is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", variable):
                raise InputError("server_key_env must name a variable, in capitals like MY_KEY.")
            address = Address.parse(entry.server, variable)
        except InputError as error:
            raise InputError(f"The catalog's model {entry.name}: {error}") from None
        # The main key goes to the main server alone.
        if self._main and address.url == self._main.url and not (variable or address.authorization):
            return self._main
        return address
