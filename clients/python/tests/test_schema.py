"""The SQL that installs and upgrades the schema."""

import os

import psycopg
import pytest
from support import install_version_1, run

import sendoff


@pytest.mark.parametrize("schema", ["sendoff", "other_1"])
@pytest.mark.parametrize("version", range(sendoff.schema_version() + 1))
def test_the_sql_is_what_the_command_prints(schema, version):
    options = ["--print", "--from", str(version), "--schema", schema]
    printed = run(os.environ["SENDOFF_BIN"], "migrate", *options)
    ours = sendoff.migration_sql(from_version=version, schema=schema)
    assert ours.split("\n") == printed.split("\n")


def test_version_1_is_upgraded_with_its_messages(empty_url):
    with psycopg.connect(empty_url, autocommit=True) as db:
        install_version_1(db)
        db.execute("select sendoff.enqueue('t', '{}', id => 'old')")
        # The second run must do nothing, as after an install of the newest version.
        for _ in range(2):
            db.execute(sendoff.migration_sql(from_version=1))
        [(version,)] = db.execute("select max(version) from sendoff.migrations")
        assert version == sendoff.schema_version()
        with db.transaction():
            assert sendoff.cancel(db, "old") == "cancelled"


def test_a_copy_without_rows_needs_repair(empty_url):
    with psycopg.connect(empty_url) as db:
        db.execute(sendoff.migration_sql())
        sequences = (
            "select oid::regclass from pg_class where relnamespace = 'sendoff'::regnamespace"
        )
        for (name,) in db.execute(f"{sequences} and relkind = 'S'").fetchall():
            db.execute(f"alter sequence {name} restart")
        with pytest.raises(sendoff.NeedsRepair) as raised:
            sendoff.enqueue(db, "t", {})
        assert "repair()" in f"{raised.value} {raised.value.hint}"


@pytest.mark.parametrize("name", ["", "A", "a.b", "a\n", "a" * 51, "pg_a", "public"])
def test_a_bad_name_is_refused(name):
    with pytest.raises(ValueError, match="cannot name"):
        sendoff.migration_sql(schema=name)


@pytest.mark.parametrize("version", [-1, sendoff.schema_version() + 1])
def test_an_unknown_version_is_refused(version):
    with pytest.raises(ValueError, match="from_version"):
        sendoff.migration_sql(from_version=version)
