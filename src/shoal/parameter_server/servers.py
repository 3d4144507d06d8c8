"""Connections to all of a job's parameter servers."""

import secrets
import threading
from collections.abc import Mapping
from functools import partial
from typing import Any, final

from shoal.cluster.spec import Address
from shoal.errors import UnavailableError
from shoal.parameter_server.shards import NotRestoredError, Operation, Shards
from shoal.remote import values
from shoal.remote.link import Link

COORDINATOR = 0
"""Its session. Each connection to a worker has another."""

Requests = Mapping[int, list[Operation]]


@final
class Job:
    """Where the servers are, and the token under which each keeps this job's shards.

    A lost server gets a new token. Even if it was only frozen, it may have missed one part of an update.
    """

    def __init__(self, addresses: list[Address], shares_memory: bool) -> None:
        self.id, self.addresses, self.shares_memory = secrets.token_hex(8), addresses, shares_memory
        self.tokens = [secrets.token_hex(8) for _ in addresses]
        self.losses: dict[int, str] = {}
        """What happened to each server that has not come back yet."""

    def lose(self, server: int, token: str, error: UnavailableError) -> None:
        if self.tokens[server] == token:
            self.losses[server] = f"{error} Once it is back, restore the last checkpoint."
            self.tokens[server] = secrets.token_hex(8)


@final
class Servers:
    """One thread at a time may use it."""

    def __init__(self, job: Job, session: int, timeout: float) -> None:
        """`timeout` is how long it waits for a server to come up."""
        self.job, self._session, self._timeout = job, session, timeout
        self._links: dict[int, tuple[Link, str]] = {}
        self.is_cut_off = False
        """A server has been out of reach, or has refused this session."""
        self.lock = threading.RLock()
        """To be held for as long as the tensors of a reply are in use."""

    def ask(self, requests: Requests, *, waits_for_return: bool = False) -> dict[int, list[Any]]:
        """Has several servers each carry out some requests, at the same time.

        The tensors in the results are valid until the next call.
        """
        unanswered, results, errors = set(requests), {}, []
        try:
            links = {server: self._open(server, waits_for_return) for server in requests}
            for server, link in links.items():
                link.send(*values.encode(requests[server]))
            for server, link in links.items():
                try:
                    results[server] = values.decode(link.receive())
                except Exception as error:
                    self.check(server)
                    self.is_cut_off |= isinstance(error, UnavailableError) and type(error) is not NotRestoredError
                    errors.append(error)
                unanswered.remove(server)
        except BaseException as error:
            self.is_cut_off |= isinstance(error, UnavailableError)
            for server in unanswered:  # A reply that came later would be taken for the next one.
                self._drop(server)
            raise
        if errors:
            raise errors[0]
        return results

    def check(self, server: int) -> bool:
        """Whether the server is up, without waiting. The call that finds it lost raises `UnavailableError`."""
        link, token = self._link(server)
        try:
            link.poll()
            link.check()
        except UnavailableError as error:
            self._drop(server)
            self.job.lose(server, token, error)
            raise UnavailableError(self.job.losses.get(server, error)) from None
        if link.is_open and token == self.job.tokens[server]:
            self.job.losses.pop(server, None)
        return link.is_open

    def close(self) -> None:
        for server in list(self._links):
            self._drop(server)

    def _link(self, server: int) -> tuple[Link, str]:
        token = self.job.tokens[server]
        if server not in self._links or self._links[server][1] != token:
            self._drop(server)
            service = partial(Shards, token, self._session)
            link = Link(f"ps {server}", self.job.addresses[server], service, shares_memory=self.job.shares_memory)
            self._links[server] = link, token
        return self._links[server]

    def _open(self, server: int, waits_for_return: bool) -> Link:
        link, _ = self._link(server)
        if not link.is_open:
            if (loss := self.job.losses.get(server)) and not waits_for_return:
                raise UnavailableError(loss)
            link.wait_until_open(self._timeout)
            self.check(server)
        return link

    def _drop(self, server: int) -> None:
        if server in self._links:
            self._links.pop(server)[0].close()
