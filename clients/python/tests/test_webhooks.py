"""The webhooks client and its example, with a real relay and the `standardwebhooks` library."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import psycopg
import pytest
from conftest import new_database
from processes import TOKEN, WEBHOOKS_TOKEN, Process, Relay, free_port, is_listening, wait_until
from standardwebhooks import Webhook
from support import ROOT, SECRET, run
from test_guide import EXAMPLES

import sendoff
from sendoff.webhooks import Webhooks

EXAMPLE = ROOT / "examples/python/webhooks"
YESTERDAY = datetime.now(UTC) - timedelta(days=1)


@contextmanager
def serving():
    """A server that keeps its `requests`, and answers with its `status`, or else hangs up."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            server.requests.append((body, dict(self.headers)))
            if server.status:
                self.send_response(server.status)
                self.send_header("content-length", "2")
                self.end_headers()
                self.wfile.write(b"\xff!")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.status = [], 200
        server.url = f"http://127.0.0.1:{server.server_port}/"
        Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def customer():
    with serving() as server:
        yield server


@pytest.fixture(scope="module")
def relay(server_url, template, tmp_path_factory):
    folder = tmp_path_factory.mktemp("webhooks")
    config = (EXAMPLE / "sendoff.toml").read_text().replace(":5000", ":*")
    config += """
        [queues.own]
        topics = ["own"]
        http = { url = "http://127.0.0.1:PORT", format = "envelope", secret.file = "secret" }
    """
    with (
        new_database(server_url, template) as url,
        psycopg.connect(url, autocommit=True) as db,
        serving() as own,
    ):
        (folder / "sendoff.toml").write_text(config.replace("PORT", str(own.server_port)))
        (folder / "secret").write_text(SECRET)
        with Relay(url, folder) as relay:
            wait_until(lambda: db.execute("select from sendoff.queues").rowcount == 2, relay)
            relay.db, relay.database_url, relay.own = db, url, own
            yield relay


@pytest.fixture
def webhooks(relay):
    return Webhooks("customers", url=relay.url, token=WEBHOOKS_TOKEN)


def test_an_endpoint_is_managed(webhooks, customer, unique):
    acme = webhooks.tenant(f"{unique}/../é ?#%")
    limits = {"rate": "120/m", "burst": 2, "concurrency": 3}
    made = acme.create(
        customer.url, topics=("invoice.*",), headers={"a": "1", "b": "2"}, secret=SECRET, **limits
    )
    assert (made.url, made.topics, made.headers) == (customer.url, ["invoice.*"], ["a", "b"])
    assert (made.rate, made.burst, made.concurrency, made.state) == (2, 2, 3, "active")
    assert made.secret == acme.secret(made.id) == SECRET and made.created_at > YESTERDAY

    changed = acme.update(
        made.id, description="é", headers={"a": None}, clear=["concurrency"], url=None
    )
    assert (changed.description, changed.headers, changed.concurrency) == ("é", ["b"], None)
    assert acme.endpoints() == [acme.endpoint(made.id)] == [changed]

    rotated = acme.rotate(made.id)
    assert rotated.secret != SECRET and rotated.old_secret_expires_at > datetime.now(UTC)
    assert rotated.secret not in repr(rotated) and customer.url not in repr(rotated)
    assert acme.test(made.id, "invoice.paid").delivered
    for secret in SECRET, rotated.secret:
        assert Webhook(secret).verify(*customer.requests[0])["type"] == "invoice.paid"
    customer.status = 500
    failed = acme.test(made.id)
    assert (failed.delivered, failed.status, failed.reply.body) == (False, 500, b"\xff!")

    with pytest.raises(sendoff.NotFound):
        webhooks.tenant("é ?#%").delete(made.id)
    acme.delete(made.id)
    assert acme.endpoints() == []


def test_deliveries_are_listed_recovered_and_retried(webhooks, relay, customer, unique):
    acme, customer.status = webhooks.tenant(unique), 410
    id = acme.create(customer.url).id
    with relay.db.transaction():
        sent = [
            sendoff.enqueue(relay.db, "invoice.paid", n, tenant=unique, ordering_key=1)
            for n in range(2)
        ]
    wait_until(lambda: acme.endpoint(id).disabled_reason == "gone")
    wait_until(lambda: [one.missed for one in acme.deliveries(id).items] == [True, True])
    page = acme.deliveries(id, limit=1)
    [newer], [older] = page.items, acme.deliveries(id, after=page.next).items
    assert [older.message_id, newer.message_id] == sent
    detail = acme.delivery(id, older.id)
    assert (detail.request.body, detail.request.headers["webhook-id"]) == (b"0", sent[0])
    assert (detail.attempts[0].status, detail.attempts[0].reply.body) == (410, b"\xff!")
    with pytest.raises(sendoff.Conflict, match="enable it first"):
        acme.retry(id, older.id)

    customer.status = 200
    acme.update(id, disabled=False)
    assert acme.deliveries(id, state="delivered").items == []
    assert len(acme.deliveries(id, state="missed").items) == 2
    assert vars(acme.recover(id, YESTERDAY)) == {"deliveries": 2, "next": None}
    wait_until(lambda: len(acme.deliveries(id, state="delivered").items) == 2)
    customer.requests.clear()
    acme.retry(id, newer.id)
    assert Webhook(acme.secret(id)).verify(*wait_until(lambda: customer.requests)[0]) == 1


def test_links_are_made_and_revoked(webhooks, unique):
    acme = webhooks.tenant(unique)
    short, *_ = [acme.create_portal_link(life) for life in (timedelta(minutes=15), None, None)]
    assert timedelta(0) < short.expires_at - datetime.now(UTC) <= timedelta(minutes=15)
    assert short.token in short.url and short.token not in repr(short)
    assert [acme.revoke_portal_links(short.id), acme.revoke_portal_links()] == [1, 2]


def test_refusals_are_typed(webhooks, relay, customer, unique):
    acme = webhooks.tenant(unique)
    with pytest.raises(sendoff.InvalidRequest) as raised:
        acme.create("not a URL")
    assert (raised.value.status, raised.value.field) == (400, "url")
    id = acme.create(customer.url).id
    with pytest.raises(sendoff.TooFrequent):
        for _ in range(21):
            acme.test(id)
    with pytest.raises(sendoff.RelayError) as raised:
        Webhooks("customers", url=relay.url, token=TOKEN).tenant(unique).endpoints()
    assert raised.value.status == 403
    with pytest.raises(TypeError, match="time zone"):
        acme.recover(id, datetime(2026, 1, 1))
    for name in None, "", ".", "..":
        for call in webhooks.tenant, acme.delete:
            with pytest.raises(ValueError, match="cannot be"):
                call(name)


@pytest.mark.parametrize("status", [None, 503])
def test_a_call_passes_a_relay_that_is_down_and_is_never_repeated(
    relay, customer, unique, monkeypatch, status
):
    monkeypatch.setattr("random.randrange", lambda count: 0)
    customer.status = status
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        urls = [f"http://127.0.0.1:{down.getsockname()[1]}", customer.url, relay.url]
        with pytest.raises(sendoff.RelayError) as raised:
            Webhooks("customers", url=urls, token=WEBHOOKS_TOKEN).tenant(
                unique
            ).create_portal_link()
    assert (raised.value.status, len(customer.requests)) == (status, 1)


def test_an_envelope_has_its_expiry(relay):
    expiry = datetime(2100, 1, 1, 0, 0, 0, 1, tzinfo=UTC)
    with relay.db.transaction():
        sendoff.enqueue(relay.db, "own", {}, expires_at=expiry)
    [(body, headers)] = wait_until(lambda: relay.own.requests)
    assert sendoff.Verifier(SECRET).verify(headers, body).expires_at == expiry


def test_the_example_and_the_guide(relay, webhooks, customer, monkeypatch):
    def billing(*arguments):
        return run(sys.executable, "billing.py", *arguments, cwd=EXAMPLE).strip()

    monkeypatch.setenv("DATABASE_URL", relay.database_url)
    monkeypatch.setenv("SENDOFF_URL", relay.url)
    monkeypatch.setenv("SENDOFF_WEBHOOKS_TOKEN", WEBHOOKS_TOKEN)
    port, acme = free_port(), webhooks.tenant("acme")
    env = os.environ | {
        "ENDPOINT_SECRET": billing("subscribe", "acme", f"http://127.0.0.1:{port}/")
    }
    command = f"-m flask --app customer run --port {port}".split()
    with (
        Process(sys.executable, *command, cwd=EXAMPLE, env=env, stdout=subprocess.PIPE) as receiver,
        receiver.stdout as printed,
    ):
        [endpoint] = acme.endpoints()
        acme.update(endpoint.id, disabled=True)
        billing("pay", "acme", "91")
        wait_until(lambda: any(one.missed for one in acme.deliveries(endpoint.id).items))
        wait_until(lambda: is_listening(port), receiver)
        billing("recover", "acme")
        wait_until(lambda: acme.deliveries(endpoint.id, state="delivered").items)
        receiver.kill()
        assert printed.read().endswith(b"invoice.paid {'invoice': '91'}\n")
    history = billing("history", "acme")
    assert history.startswith("invoice.paid delivered") and history.endswith("204")
    assert "portal_" in billing("portal", "acme")

    guide = {}
    exec(EXAMPLES["customers.py"], guide)  # noqa: S102
    secret = guide["subscribe"]("initech", customer.url)
    assert Webhook(secret).verify(*customer.requests[0])["test"]
    assert "portal_" in guide["portal_url"]("initech")
