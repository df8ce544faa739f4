import assert from "node:assert/strict";
import { after, test } from "node:test";

import { getRequestListener } from "@hono/node-server";
import express from "express";
import pg from "pg";
import { InvalidMarker, Receiver, Rejected, Verifier, type Message } from "sendoff";
import { migrationSql } from "sendoff/migrations";
import { signedRequest } from "sendoff/testing";

import { column, newDatabase, newSecret, serve } from "./support/environment.js";
import { newMessage, read } from "./support/message.js";

const url = await newDatabase(migrationSql());
const database = new pg.Pool({ connectionString: url });
after(() => database.end());
const secret = newSecret();
const options = { database, secret, consumer: "tests" };
const ignore = () => {};

test("a signed request carries every field", async () => {
  const message = newMessage({ id: " é%41", orderingKey: "a\nb", tenant: "t", metadata: { K: "☃" }, payloadVersion: 2, claim: "a%b" });
  const request = signedRequest(message, secret);
  const found = await new Verifier({ secret }).verify(request.headers, request.body);
  assert.deepEqual({ ...found, json: message.json }, message);
});

test("only inOrder skips an overtaken message, and only within its tenant", async () => {
  const { fetch } = new Receiver({ ...options, inOrder: (one) => (one.topic === "set" ? one.orderingKey : null) }, ignore);
  const send = (fields: Partial<Message>) => read(fetch(signedRequest(newMessage({ orderingKey: "k", ...fields }), secret)));
  // A number cannot tell these two apart.
  const [earlier, later] = [2n ** 60n, 2n ** 60n + 1n];
  assert.equal(await send({ topic: "set", sequence: later }), "200 new");
  assert.equal(await send({ topic: "set", sequence: earlier }), "200 stale");
  assert.equal(await send({ topic: "set", sequence: earlier, tenant: "acme" }), "200 new");
  assert.equal(await send({ topic: "add", sequence: earlier }), "200 new");
});

test("a message from before the horizon is recorded, and not applied", async () => {
  await column(url, "select sendoff.inbox_prune('pruned', now())");
  const { fetch } = new Receiver({ ...options, consumer: "pruned" }, () => assert.fail());
  const message = newMessage({ createdAt: "2001-01-01T00:00:00.000000Z" });
  assert.equal(await read(fetch(signedRequest(message, secret))), "200 too_old");
  assert.deepEqual(await column(url, "select message_id from sendoff.inbox_too_old"), [message.id]);
});

test("a rejection sets the reply, and leaves the message new", async () => {
  const request = () => signedRequest(newMessage({ id: "rejected", payload: Buffer.from("private") }), secret);
  const decoding = new Receiver(options, (_, message) => message.json());
  const refusing = new Receiver(options, () => Promise.reject(new Rejected(410, "gone")));
  assert.equal(await read(decoding.fetch(request())), "422 the payload is not JSON");
  assert.equal(await read(refusing.fetch(request())), "410 gone");
  assert.equal(await read(new Receiver(options, ignore).fetch(request())), "200 new");
  assert.throws(() => new Rejected(200, "fine"), RangeError);
});

test("a handler that cannot have worked gets no marker", async () => {
  const request = () => signedRequest(newMessage({ id: "unworked" }), secret);
  for (const handler of [async function* () {}, function* () {}, () => new Error("oops")]) {
    assert.match(await read(new Receiver({ ...options, onError: ignore }, handler).fetch(request())), /^500/);
  }
  assert.equal(await read(new Receiver(options, ignore).fetch(request())), "200 new");
});

test("Express replies to good, unsigned and parsed requests", async (t) => {
  const errors: unknown[] = [];
  const { node } = new Receiver({ ...options, onError: (error) => errors.push(error) }, ignore);
  const app = express().post("/", node).post("/raw", express.raw({ type: "*/*" }), node).post("/json", express.json(), node);
  const base = await serve(t, app);
  const send = (path: string, fields = {}) => read(fetch(signedRequest(newMessage(fields), secret, base + path)));
  assert.equal(await send("/"), "200 new");
  assert.equal(await send("/raw"), "200 new");
  assert.match(await read(fetch(base, { method: "POST" })), /^401 .*give the queue a secret/);
  assert.match(await send("/json"), /^500/);
  assert.match(String(errors), /before any body parser/);
});

test("a body that is too large gets 413, and later requests are served", async (t) => {
  const routes = new Receiver({ ...options, maxBodyBytes: 1000 }, ignore);
  for (const listener of [routes.node, getRequestListener(routes.fetch)]) {
    const base = await serve(t, listener);
    const send = (size: number) => read(fetch(signedRequest(newMessage({ payload: Buffer.alloc(size) }), secret, base)));
    assert.match(await send(200_000), /^413 .*maxBodyBytes/);
    for (let time = 0; time < 3; time++) assert.equal(await send(1), "200 new");
  }
});

test("the inbox's refusals are typed", async () => {
  const errors: unknown[] = [];
  const nameless = new Receiver({ ...options, consumer: "", onError: (error) => errors.push(error) }, ignore);
  assert.match(await read(nameless.fetch(signedRequest(newMessage(), secret))), /^500/);
  assert.ok(errors[0] instanceof InvalidMarker);
});

test("a body is read only after the headers pass, and must be whole", async () => {
  const { headers } = signedRequest(newMessage(), secret);
  const broken = { [Symbol.asyncIterator]: () => ({ next: () => Promise.reject(new Error("reset")) }) };
  await assert.rejects(new Verifier({ secret: newSecret() }).verify(headers, broken), { status: 401 });
  await assert.rejects(new Verifier({ secret }).verify(headers, broken), { status: 400 });
});

test("a connection that is lost in the handler fails only that request", async () => {
  const request = () => signedRequest(newMessage({ id: "lost" }), secret);
  const losing = new Receiver({ ...options, onError: ignore }, (tx) => tx.query("select pg_terminate_backend(pg_backend_pid())"));
  assert.match(await read(losing.fetch(request())), /^500/);
  assert.equal(await read(new Receiver(options, ignore).fetch(request())), "200 new");
});

test("bad settings are refused at once", () => {
  for (const bad of [undefined, "", [], "whsec_c2hvcnQ=", `${secret}!`]) {
    assert.throws(() => new Receiver({ ...options, secret: bad }, ignore), /secret/);
  }
  assert.throws(() => new Receiver({ ...options, maxBodyBytes: NaN }, ignore), RangeError);
  assert.throws(() => new Receiver({ ...options, schema: "public" }, ignore), /cannot name/);
});
