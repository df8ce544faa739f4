"""Finds the driver for a connection. A library is imported only if the caller already uses it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeAlias

from .base import AsyncDriver, Driver

if TYPE_CHECKING:
    from . import asyncpg, django, psycopg, sqlalchemy

Connection: TypeAlias = "psycopg.Sync | sqlalchemy.Sync | django.Sync"
AsyncConnection: TypeAlias = "psycopg.Async | sqlalchemy.Async | asyncpg.Async"

_LIBRARIES = ("asyncpg", "django", "psycopg", "sqlalchemy")


def driver(db: object) -> Driver:
    found = _find(db)
    if isinstance(found, AsyncDriver):
        raise TypeError("this connection is async: use sendoff.aio or sendoff.AsyncReceiver")
    return found


def async_driver(db: object) -> AsyncDriver:
    found = _find(db)
    if isinstance(found, Driver):
        raise TypeError("this connection is not async: use sendoff.enqueue or sendoff.Receiver")
    return found


def _find(db: Any) -> Driver | AsyncDriver:
    for cls in type(db).__mro__:
        library = cls.__module__.partition(".")[0]
        if library in _LIBRARIES:
            found: Driver | AsyncDriver | None = import_module(f"{__name__}.{library}").adapt(db)
            if found:
                return found
    raise TypeError(
        f"Sendoff cannot use a {type(db).__module__}.{type(db).__name__}: pass the connection or "
        "session that has your transaction, from psycopg 3, asyncpg, SQLAlchemy or Django"
    )
