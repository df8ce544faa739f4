"""What each message does to the accounts. The consumer and the worker share it."""

import psycopg
import sendoff

EFFECTS = {
    "points.earned": """insert into accounts (id, points) values (%(account)s, %(points)s)
        on conflict (id) do update set points = accounts.points + excluded.points""",
    "balance.reported": """insert into accounts (id, balance) values (%(account)s, %(balance)s)
        on conflict (id) do update set balance = excluded.balance""",
}


def apply(db: psycopg.Connection, message: sendoff.Message | sendoff.Job) -> None:
    db.execute(EFFECTS[message.topic], message.json())
