"""The schema's name, and the SQL that installs and upgrades it."""

import re
from importlib.resources import files

DEFAULT_SCHEMA = "sendoff"

_SCRIPTS = files("sendoff") / "sql"


def in_schema(sql: str, schema: str) -> str:
    """Points SQL that is written for the default schema at another."""
    if not re.fullmatch(r"(?!pg_|public$|information_schema$)[a-z0-9_]{1,50}", schema):
        raise ValueError(
            f"{schema!r} cannot name Sendoff's schema: it needs one of its own, "
            "named with 1 to 50 lower-case letters, digits and underscores"
        )
    return sql if schema == DEFAULT_SCHEMA else sql.replace("sendoff.", f'"{schema}".')


def schema_version() -> int:
    """The version of the schema that this package installs and needs."""
    return 1 + sum(script.name.startswith("upgrade_") for script in _SCRIPTS.iterdir())


def migration_sql(*, from_version: int = 0, schema: str = DEFAULT_SCHEMA) -> str:
    """The SQL that `sendoff migrate --print` prints: an install, or an upgrade from a version."""
    newest = schema_version()
    if not 0 <= from_version <= newest:
        raise ValueError(f"from_version must be from 0 to {newest}, not {from_version}")
    if from_version == 0:
        return in_schema(_script("install"), schema).replace("{schema}", f'"{schema}"')
    upgrades = (_script(f"upgrade_{version}") for version in range(from_version + 1, newest + 1))
    return in_schema("".join(upgrades), schema)


def _script(name: str) -> str:
    return (_SCRIPTS / f"{name}.sql").read_text("utf-8")
