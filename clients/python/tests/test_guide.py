"""Runs the examples in docs/python.md, with real servers and a real relay."""

import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import psycopg
import pytest
from support import ROOT, SECRET, django_database, run, sqlalchemy_url

import sendoff

GUIDE = (ROOT / "docs/python.md").read_text("utf-8")
EXAMPLES = dict(re.findall(r"```python ?(.*)\n([^`]*)```", GUIDE))
[TABLES] = re.findall(r"```sql\n([^`]*)```", GUIDE)

SCAFFOLD = {
    "shop/__init__.py": "",
    "shop/migrations/__init__.py": "",
    "shop/migrations/0002_tables.py": f"""
from django.db import migrations
class Migration(migrations.Migration):
    dependencies = [("shop", "0001_sendoff")]
    operations = [migrations.RunSQL({TABLES!r})]
""",
    "alembic.ini": "[alembic]\nscript_location = %(here)s\n",
    "env.py": """
import os, alembic, sqlalchemy
with sqlalchemy.create_engine(os.environ["SQLALCHEMY_URL"]).begin() as db:
    alembic.context.configure(connection=db)
    alembic.context.run_migrations()
""",
    "place_order.py": """
import asyncio, os, django, psycopg
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
import orders, orders_sqlalchemy, shop.orders
django.setup()
with psycopg.connect(os.environ["DATABASE_URL"]) as db:
    orders.place_order(db, 1)
shop.orders.place_order(2)
session = AsyncSession(create_async_engine(os.environ["SQLALCHEMY_URL"]))
asyncio.run(orders_sqlalchemy.place_order(session, 3))
""",
}

SERVERS = {
    "flask": "flask --app flask_app run --port {port}",
    "fastapi": "uvicorn fastapi_app:app --port {port}",
    "django": "django runserver --noreload 127.0.0.1:{port}",
}


@pytest.fixture
def db(empty_url, tmp_path, monkeypatch):
    """Writes the examples into the working directory, and connects to their empty database."""
    settings = f"""
DATABASES = {{"default": {django_database(empty_url)!r}}}
INSTALLED_APPS, ROOT_URLCONF, SECRET_KEY, ALLOWED_HOSTS = ["shop"], "shop.urls", "test", ["*"]
"""
    for name, code in (EXAMPLES | SCAFFOLD | {"settings.py": settings}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATABASE_URL", empty_url)
    monkeypatch.setenv("SQLALCHEMY_URL", sqlalchemy_url(empty_url, "psycopg"))
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "settings")
    monkeypatch.setenv("WEBHOOK_SECRET", SECRET)
    monkeypatch.delenv("DJANGO_ALLOW_ASYNC_UNSAFE", raising=False)
    with psycopg.connect(empty_url, autocommit=True) as db:
        yield db


def python(arguments):
    return run(sys.executable, *arguments.split())


@contextmanager
def running(*command):
    with subprocess.Popen(command) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait_until(condition, process):
    # The limit only keeps a failure from hanging.
    for _ in range(2400):
        if condition():
            return
        assert process.poll() is None
        time.sleep(0.05)
    pytest.fail("the condition never held")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_every_example_is_one_that_is_run():
    assert set(EXAMPLES) == {
        *("versions/0001_sendoff.py", "shop/migrations/0001_sendoff.py", "install.py"),
        *("orders.py", "orders_sqlalchemy.py", "shop/orders.py", "reminders.py"),
        *("flask_app.py", "fastapi_app.py", "shop/urls.py", "test_orders.py", "shop/tests.py"),
    }


@pytest.mark.parametrize("command", ["install.py", "-m alembic upgrade head", "-m django migrate"])
def test_migrations(db, command):
    python(command)
    [(version,)] = db.execute("select max(version) from sendoff.migrations")
    assert version == sendoff.schema_version()
    python("reminders.py")


def test_the_guides_own_tests(db):
    python("install.py")
    db.execute(TABLES)
    assert "1 passed" in python("-m pytest test_orders.py")
    assert "Found 1 test" in python("-m django test shop --noinput")


@pytest.mark.parametrize("server", SERVERS)
def test_a_relay_delivers_in_every_format(db, tmp_path, server):
    python("install.py")
    db.execute(TABLES)
    python("place_order.py")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    config = ""
    for order, format in enumerate(["raw", "envelope", "cloudevents"], 4):
        # Every queue takes the first three orders, so the inbox must drop two copies of each.
        config += f"""
            [queues.{format}]
            topics = ["orders.placed", "{format}"]
            start = "earliest"
            [queues.{format}.http]
            url = "http://127.0.0.1:{port}/"
            format = "{format}"
            secret = {{ env = "WEBHOOK_SECRET" }}
        """
        metadata = {"tenant_id": "7", "userId": "é", "a b": "", "plain": "a, b"}
        with db.transaction():
            sendoff.enqueue(db, format, {"order": order}, tenant=" é%", metadata=metadata)
    (tmp_path / "sendoff.toml").write_text(config)

    delivered = "select from sendoff.attempts where outcome = 'delivered'"
    with running(sys.executable, "-m", *SERVERS[server].format(port=port).split()) as receiver:
        wait_until(lambda: is_listening(port), receiver)
        with running(os.environ["SENDOFF_BIN"], "serve") as relay:
            wait_until(lambda: db.execute(delivered).rowcount == 12, relay)
    shipped = db.execute("select order_id from shipments order by 1")
    assert [order for (order,) in shipped] == [1, 2, 3, 4, 5, 6]
