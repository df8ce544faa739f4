"""The tests need SENDOFF_BIN, and start their own PostgreSQL."""

import os
from contextlib import contextmanager
from urllib.parse import urlsplit
from uuid import uuid4

import django
import psycopg
import pytest
from django.conf import settings
from libraries import LIBRARIES
from processes import postgres
from support import django_database

import sendoff

pytest_plugins = ["pulling"]


@pytest.fixture(scope="session")
def server_url():
    with postgres() as server:
        yield server.url


@contextmanager
def new_database(server, template="template1"):
    name = f"python_{uuid4().hex}"
    with psycopg.connect(server, autocommit=True) as admin:
        admin.execute(f"create database {name} template {template}")
        try:
            yield urlsplit(server)._replace(path=f"/{name}").geturl()
        finally:
            admin.execute(f"drop database {name} with (force)")


@pytest.fixture
def empty_url(server_url):
    with new_database(server_url) as url:
        yield url


@pytest.fixture(scope="session")
def template(server_url):
    """The name of a database with the schema, which is quicker to copy than to install."""
    with new_database(server_url) as url:
        with psycopg.connect(url) as db:
            db.execute(sendoff.migration_sql())
        yield urlsplit(url).path[1:]


@pytest.fixture
def installed_url(server_url, template):
    with new_database(server_url, template) as url:
        yield url


@pytest.fixture(scope="session")
def url(server_url, template):
    """A database that tests share, with the schemas `sendoff`, `other` and, for relays, `pulled`."""
    with new_database(server_url, template) as url:
        with psycopg.connect(url) as db:
            for schema in "other", "pulled":
                db.execute(sendoff.migration_sql(schema=schema))
            db.execute("create table effects (id text)")
        # One async suite drives the sync libraries too.
        os.environ["DJANGO_ALLOW_ASYNC_UNSAFE"] = "1"
        settings.configure(
            DATABASES={"default": django_database(url)}, ALLOWED_HOSTS=["*"], SECRET_KEY="test"
        )
        django.setup()
        yield url


@pytest.fixture
def observer(url):
    """A second connection, which sees only what was committed."""
    with psycopg.connect(url, autocommit=True) as db:
        yield db


@pytest.fixture
def unique():
    return uuid4().hex


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=LIBRARIES)
async def library(request, url, anyio_backend):
    async with LIBRARIES[request.param](url) as library:
        yield library
