"""The same requests through each framework."""

import types
from functools import partial

import django.db
import django.test
import django.urls
import fastapi
import flask
import httpx
import psycopg
import pytest
from support import SECRET, effects, message

import sendoff.django
import sendoff.fastapi
import sendoff.flask
from sendoff.testing import signed_headers


def record(db, message):
    with db.cursor() as cursor:
        cursor.execute("insert into effects values (%s)", [message.id])
    assert message.json() != "fail"


RECEIVER = sendoff.Receiver(record, consumer="a.b", secret=sendoff.Verifier(SECRET, max_body=10))


async def through_flask(url, headers, body):
    app = flask.Flask(__name__)
    app.post("/")(sendoff.flask.view(RECEIVER, partial(psycopg.connect, url)))
    return app.test_client().post("/", data=body, headers=headers)


async def through_fastapi(url, headers, body):
    app = fastapi.FastAPI()
    app.post("/")(sendoff.fastapi.view(RECEIVER, partial(psycopg.connect, url)))
    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    async with httpx.AsyncClient(transport=transport) as client:
        return await client.post("http://127.0.0.1/", content=body, headers=headers)


async def through_django(url, headers, body):
    urls = types.ModuleType("urls")
    urls.urlpatterns = [django.urls.path("", sendoff.django.view(RECEIVER))]
    csrf = ["django.middleware.csrf.CsrfViewMiddleware"]
    with django.test.override_settings(ROOT_URLCONF=urls, MIDDLEWARE=csrf):
        client = django.test.Client(enforce_csrf_checks=True, raise_request_exception=False)
        reply = client.post("/", body, headers["content-type"], headers=headers)
    django.db.connection.close()
    return reply


@pytest.mark.parametrize("post", [through_flask, through_fastapi, through_django])
async def test_replies(post, url, observer, unique):
    for payload, secret, status, applied in [
        (b"{}", "A" * 32, 401, 0),
        (b"1" * 11, SECRET, 413, 0),
        (b"1" * 100_000, SECRET, 413, 0),
        (b"{", SECRET, 422, 0),
        (b'"fail"', SECRET, 500, 0),
        (b"1" * 10, SECRET, 200, 1),
        (b"1" * 10, SECRET, 200, 1),
    ]:
        reply = await post(url, signed_headers(message(unique, payload=payload), secret), payload)
        assert (reply.status_code, effects(observer, unique)) == (status, applied)


def test_an_unverified_request_takes_no_connection():
    assert RECEIVER.receive({}, b"", lambda: pytest.fail("connected")).status == 401
