"""What several test files share."""

import json
import subprocess
from datetime import UTC, datetime
from pathlib import Path

from psycopg.conninfo import conninfo_to_dict

from sendoff import Message

ROOT = Path(__file__).parents[3]
VECTORS = json.loads((ROOT / "clients/vectors.json").read_text("utf-8"))
SECRET = VECTORS["requests"][0]["secrets"][0]


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install_version_1(db):
    db.execute("create schema sendoff")
    db.execute((ROOT / "crates/schema/versions/1.sql").read_text("utf-8"))
    db.execute("insert into sendoff.migrations (version) values (1)")


def django_database(url):
    options = conninfo_to_dict(url)
    return {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": options.pop("dbname"),
        "OPTIONS": options,
        "ATOMIC_REQUESTS": True,
    }


def sqlalchemy_url(url, driver):
    return f"postgresql+{driver}://{url.partition('://')[2]}"


def message(id, **fields):
    defaults = {
        "topic": "orders.placed",
        "payload": b"{}",
        "content_type": "application/json",
        "payload_version": 1,
        "metadata": {},
        "ordering_key": None,
        "tenant": None,
        "created_at": datetime(2026, 3, 1, tzinfo=UTC),
        "queue": "orders",
        "attempt": 1,
        "sequence": 1,
    }
    return Message(id=id, **defaults | fields)


def effects(observer, id):
    return observer.execute("select count(*) from effects where id = %s", [id]).fetchone()[0]
