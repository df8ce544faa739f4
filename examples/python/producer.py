"""Records a purchase and its message in one transaction: producer.py ACCOUNT POINTS"""

import argparse
import os

import psycopg
import sendoff


def purchase(db: psycopg.Connection, account: str, points: int) -> None:
    with db.transaction():
        db.execute("insert into purchases (account, points) values (%s, %s)", [account, points])
        earned = {"account": account, "points": points}
        sendoff.enqueue(db, "points.earned", earned, ordering_key=account)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("account")
    parser.add_argument("points", type=int)
    arguments = parser.parse_args()
    with psycopg.connect(os.environ["DATABASE_URL"]) as connection:
        purchase(connection, arguments.account, arguments.points)
