"""A billing service that tells its customers when an invoice is paid."""

import argparse
import inspect
import os
from datetime import UTC, datetime, timedelta

import psycopg
import sendoff
from sendoff.webhooks import Webhooks

webhooks = Webhooks("customers")


def subscribe(customer: str, url: str) -> None:
    """Registers the customer's URL, and prints the secret to give them."""
    print(webhooks.tenant(customer).create(url, topics=["invoice.paid"]).secret)


def pay(customer: str, invoice: str) -> None:
    """Enqueues the event, in the transaction that would record the payment."""
    with psycopg.connect(os.environ["DATABASE_URL"]) as db, db.transaction():
        event = {"type": "invoice.paid", "data": {"invoice": invoice}}
        sendoff.enqueue(db, "invoice.paid", event, tenant=customer)


def history(customer: str) -> None:
    """Prints the latest deliveries, with the status of each attempt."""
    own = webhooks.tenant(customer)
    for endpoint in own.endpoints():
        for delivery in own.deliveries(endpoint.id).items:
            print(delivery.topic, delivery.state, *(one.status for one in delivery.attempts))


def recover(customer: str) -> None:
    """Enables the customer's endpoints, and sends what they have missed in the last week."""
    own = webhooks.tenant(customer)
    for endpoint in own.endpoints():
        own.update(endpoint.id, disabled=False)
        since: datetime | None = datetime.now(UTC) - timedelta(days=7)
        while since:
            since = own.recover(endpoint.id, since).next


def portal(customer: str) -> None:
    """Prints a link at which the customer manages their own endpoints."""
    print(webhooks.tenant(customer).create_portal_link(timedelta(minutes=15)).url)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for run in subscribe, pay, history, recover, portal:
        command = commands.add_parser(run.__name__, help=run.__doc__)
        command.set_defaults(run=run)
        for name in inspect.signature(run).parameters:
            command.add_argument(name)
    arguments = vars(parser.parse_args())
    arguments.pop("run")(**arguments)
