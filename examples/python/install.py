"""Creates Sendoff's schema and the application's tables in DATABASE_URL."""

import os
from pathlib import Path

import psycopg
import sendoff

with psycopg.connect(os.environ["DATABASE_URL"]) as db:
    db.execute(sendoff.migration_sql())
    db.execute((Path(__file__).parent / "../accounts/tables.sql").read_text())
