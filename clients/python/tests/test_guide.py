"""Runs the examples in docs/python.md and the README, with real servers and a real relay."""

import os
import re
import sys
from pathlib import Path

import psycopg
import pytest
from processes import TOKEN, Process, Relay, free_port, is_listening, wait_until
from support import ROOT, SECRET, django_database, install_version_1, run, sqlalchemy_url

import sendoff

GUIDE = (ROOT / "docs/python.md").read_text("utf-8")
EXAMPLES = dict(re.findall(r"```python ?(.*)\n([^`]*)```", GUIDE))
[PULL, ASYNC_ON] = re.findall(r"```toml\n([^`]*)```", GUIDE)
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
def guide_url(request):
    """A database with the schema and the tables, or an empty one for a test of a migration."""
    if "command" in request.fixturenames:
        return request.getfixturevalue("empty_url")
    url = request.getfixturevalue("installed_url")
    with psycopg.connect(url) as db:
        db.execute(TABLES)
    return url


@pytest.fixture
def db(guide_url, tmp_path, monkeypatch):
    """Writes the examples into the working directory, and connects to their database."""
    settings = f"""
DATABASES = {{"default": {django_database(guide_url)!r}}}
INSTALLED_APPS, ROOT_URLCONF, SECRET_KEY, ALLOWED_HOSTS = ["shop"], "shop.urls", "test", ["*"]
"""
    for name, code in (EXAMPLES | SCAFFOLD | {"settings.py": settings}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATABASE_URL", guide_url)
    monkeypatch.setenv("SQLALCHEMY_URL", sqlalchemy_url(guide_url, "psycopg"))
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "settings")
    monkeypatch.setenv("WEBHOOK_SECRET", SECRET)
    monkeypatch.delenv("DJANGO_ALLOW_ASYNC_UNSAFE", raising=False)
    with psycopg.connect(guide_url, autocommit=True) as db:
        yield db


def python(arguments):
    return run(sys.executable, *arguments.split())


def shipped(db):
    return [order for (order,) in db.execute("select order_id from shipments order by 1")]


def delivered(db):
    return db.execute("select from sendoff.attempts where outcome = 'delivered'").rowcount


def enqueue_once_declared(db, topic, payload):
    wait_until(lambda: db.execute("select from sendoff.queues").rowcount)
    with db.transaction():
        sendoff.enqueue(db, topic, payload)


def test_every_example_is_one_that_is_run():
    assert set(EXAMPLES) == {
        *("versions/0001_sendoff.py", "shop/migrations/0001_sendoff.py", "install.py"),
        *("orders.py", "orders_sqlalchemy.py", "shop/orders.py", "reminders.py"),
        *("flask_app.py", "fastapi_app.py", "shop/urls.py", "test_orders.py", "shop/tests.py"),
        *("worker.py", "async_worker.py", "slow_app.py", "test_worker.py"),
        *("timing.py", "shop/migrations/0003_capture.py", "customers.py"),
    }


@pytest.mark.parametrize("command", ["install.py", "-m alembic upgrade head", "-m django migrate"])
def test_migrations(db, installed_url, command):
    python(command)
    functions = "select prosrc from pg_proc where pronamespace = 'sendoff'::regnamespace order by 1"
    with psycopg.connect(installed_url) as direct:
        assert db.execute(functions).fetchall() == direct.execute(functions).fetchall()
    [(version,)] = db.execute("select max(version) from sendoff.migrations")
    assert version == sendoff.schema_version()
    python("reminders.py")
    if "django" in command:
        assert db.execute("select topic from sendoff.captures").fetchall() == [("changes.orders",)]
        python("-m django migrate shop 0002")
        assert not db.execute("select from sendoff.captures").rowcount


@pytest.mark.parametrize("command", ["-m alembic upgrade head", "-m django migrate"])
def test_upgrades(db, command):
    install_version_1(db)
    for path in Path().glob("**/0001_sendoff.py"):
        path.write_text(path.read_text().replace("migration_sql(", "migration_sql(from_version=1"))
    python(command)
    [(version,)] = db.execute("select max(version) from sendoff.migrations")
    assert version == sendoff.schema_version()


def test_the_readmes_example_enqueues_a_message(db):
    [code] = re.findall(r"```python\n([^`]*)```", (ROOT / "README.md").read_text("utf-8"))
    example = {}
    exec(code, example)  # noqa: S102
    example["refund"](db)
    messages = db.execute("select topic, ordering_key from sendoff.messages").fetchall()
    assert messages == [("refunds.due", "customer-7")]


def test_the_guides_own_tests(db):
    python("timing.py")
    topics = db.execute("select topic from sendoff.enqueued(true)").fetchall()
    assert topics == [("sms.login",), ("search.reindex",)]
    assert "2 passed" in python("-m pytest test_orders.py test_worker.py")
    assert "Found 1 test" in python("-m django test shop --noinput")


@pytest.mark.parametrize("server", SERVERS)
def test_a_relay_delivers_in_every_format(db, tmp_path, server):
    python("place_order.py")
    port = free_port()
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

    with Process(sys.executable, "-m", *SERVERS[server].format(port=port).split()) as receiver:
        wait_until(lambda: is_listening(port), receiver)
        with Process(os.environ["SENDOFF_BIN"], "serve") as relay:
            wait_until(lambda: delivered(db) == 12, relay)
    assert shipped(db) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize("script", ["worker.py", "async_worker.py"])
def test_a_worker_ships_and_stops_on_sigterm(db, guide_url, tmp_path, monkeypatch, script):
    (tmp_path / "sendoff.toml").write_text(PULL)
    with Relay(guide_url, tmp_path) as relay:
        monkeypatch.setenv("SENDOFF_URL", relay.url)
        monkeypatch.setenv("SENDOFF_WORKER_TOKEN", TOKEN)
        with Process(sys.executable, script) as worker:
            enqueue_once_declared(db, "orders.placed", {"order": 1})
            wait_until(lambda: delivered(db), relay, worker)
            worker.stop()
    assert shipped(db) == [1]


def test_a_receiver_settles_after_its_reply(db, guide_url, tmp_path, monkeypatch):
    port = free_port()
    (tmp_path / "sendoff.toml").write_text(ASYNC_ON.replace("5000", str(port)))
    with Relay(guide_url, tmp_path) as relay:
        monkeypatch.setenv("SENDOFF_URL", relay.url)
        monkeypatch.setenv("SENDOFF_WORKER_TOKEN", TOKEN)
        with Process(sys.executable, *f"-m flask --app slow_app run --port {port}".split()) as app:
            wait_until(lambda: is_listening(port), app)
            with db.transaction():
                # The receiver has replied and extended its claim by the time that it waits here.
                db.execute("lock shipments")
                with psycopg.connect(guide_url, autocommit=True) as other:
                    enqueue_once_declared(other, "orders.placed", {"order": 1})
                    wait_until(
                        lambda: other.execute("select from pg_locks where not granted").rowcount
                    )
                    assert not delivered(other)
            wait_until(lambda: delivered(db), relay, app)
    assert shipped(db) == [1]
