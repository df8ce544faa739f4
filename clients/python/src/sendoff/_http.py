"""A connection to the API of whichever relay answers."""

import json
import logging
import os
import random
import re
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from math import ceil
from ssl import SSLContext
from typing import Any
from urllib.parse import SplitResult, urlsplit

from ._errors import BY_STATUS, RelayError

log = logging.getLogger("sendoff")


def duration(seconds: float) -> str:
    return f"{ceil(seconds * 1000)}ms"


def encode(body: object) -> bytes:
    return json.dumps(body, separators=(",", ":"), check_circular=False).encode()


class Relays:
    """Where the relays are, and the token that they take."""

    def __init__(
        self,
        url: str | Sequence[str] | None,
        token: str | None,
        tls: SSLContext | None,
        token_variable: str = "SENDOFF_WORKER_TOKEN",
    ) -> None:
        url = os.environ.get("SENDOFF_URL", "") if url is None else url
        urls = url.replace(",", " ").split() if isinstance(url, str) else url
        if not urls:
            raise ValueError("no relay is named: pass `url`, or set SENDOFF_URL")
        self.urls = [_parse(one) for one in urls]
        token = (os.environ.get(token_variable, "") if token is None else token).strip()
        if not re.fullmatch(r"[!-~]+", token):
            raise ValueError(
                f"a token is one word of printable ASCII: pass `token`, or set {token_variable}"
            )
        self.headers = {"authorization": f"Bearer {token}", "content-type": "application/json"}
        self.tls = tls
        # All connections follow this, so that only one of them waits for a frozen relay.
        self.current = random.randrange(len(self.urls))

    def leave(self, index: int) -> int:
        """Returns the relay to try after one that has failed."""
        following = (index + 1) % len(self.urls)
        if self.current == index:
            self.current = following
        return following


def _parse(url: str) -> SplitResult:
    with suppress(ValueError):
        parts = urlsplit(url)
        is_plain = re.fullmatch(r"[!-~]+", url) and not re.search(r"[@?#]", url)
        if is_plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    # The text is left out, since it may hold a password.
    raise ValueError("a relay's URL must look like http://HOST:PORT or https://HOST/PREFIX")


class Connection:
    """Keeps to one relay until that fails. One thread calls it, and any other may interrupt it."""

    def __init__(self, relays: Relays) -> None:
        self.relays = relays
        self._index = relays.current
        self._http: HTTPConnection | None = None
        self._interrupted = False
        self._lock = threading.Lock()

    def post(self, path: str, body: bytes, timeout: float) -> Any:
        """Makes a call that is safe to repeat, and returns the first good answer's JSON."""
        if answer := self.call("POST", path, body, timeout, repeatable=True):
            return answer
        raise RelayError("the answer is empty, so it is not a relay's")

    def call(
        self, method: str, path: str, body: bytes | None, timeout: float, *, repeatable: bool
    ) -> Any:
        """Tries each relay once. A call that is not repeatable ends at the first that it reaches."""
        urls = self.relays.urls
        if self._index != self.relays.current:
            self.close()
            self._index = self.relays.current
        errors: list[RelayError] = []
        while True:
            url, was_kept = urls[self._index], self._http is not None
            try:
                answer = self._call(url, method, path, body, timeout)
            except RelayError as error:
                is_final = error.status in (400, 413) or (self._http is not None and not repeatable)
                self.close()
                # A connection that was kept may have been closed since, which is no relay's fault.
                is_closed = not (error.status or isinstance(error.__context__, TimeoutError))
                if not (was_kept and is_closed):
                    errors.append(error)
                    self._index = self.relays.leave(self._index)
                if self._interrupted or is_final:
                    raise
                if len(errors) == len(urls):
                    # The call is refused only if every relay refuses it.
                    chosen = next((it for it in errors if not it.is_refusal), error)
                    raise chosen from chosen.__cause__
            else:
                if errors:
                    self.relays.current = self._index
                    log.warning("moved to %s, because %s", url.netloc, errors[0])
                return answer

    def interrupt(self) -> None:
        """Ends a waiting call, and refuses later ones. An answer on its way can still be read."""
        with self._lock, suppress(OSError):
            self._interrupted = True
            if self._http and (sock := self._http.sock):
                # A TLS socket's own method would end the reading too.
                socket.socket.shutdown(sock, socket.SHUT_WR)

    def close(self) -> None:
        with self._lock:
            if self._http:
                self._http.close()
            self._http = None

    def _call(
        self, url: SplitResult, method: str, path: str, body: bytes | None, timeout: float
    ) -> Any:
        try:
            http = self._connect(url, timeout)
            http.request(method, f"{url.path.rstrip('/')}/api/v1{path}", body, self.relays.headers)
            with http.getresponse() as response:
                status, text = response.status, response.read()
        except (OSError, HTTPException) as error:
            raise RelayError(f"{url.netloc} did not answer: {error!r}") from None
        return _read_answer(f"{url.netloc} answered {status}", status, text)

    def _connect(self, url: SplitResult, timeout: float) -> HTTPConnection:
        http = self._http
        if not (http and http.sock):
            if url.scheme == "https":
                http = HTTPSConnection(url.netloc, context=self.relays.tls)
            else:
                http = HTTPConnection(url.netloc)
            http.timeout = min(timeout, 5)
            http.connect()
        with self._lock:
            self._http = http
            if self._interrupted:
                raise InterruptedError
        http.sock.settimeout(timeout)
        return http


def _read_answer(answered: str, status: int, text: bytes) -> Any:
    if status == 204:
        return {}
    with suppress(ValueError, KeyError, TypeError):
        answer = json.loads(text)
        if status in (200, 201) and isinstance(answer, dict):
            return answer
        kind = BY_STATUS.get(status, RelayError)
        raise kind(f"{answered}: {answer['error']!r}", status, answer.get("field"))
    raise RelayError(f"{answered}: the answer is not a relay's", status)
