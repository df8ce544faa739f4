// The webhooks client, with a real relay and the `standardwebhooks` library.

import assert from "node:assert/strict";
import { text } from "node:stream/consumers";
import { after, describe, test, type TestContext } from "node:test";

import { migrationSql } from "sendoff/migrations";
import { Webhooks } from "sendoff/webhooks";
import { Webhook } from "standardwebhooks";

import { column, newDatabase, serve } from "./support/environment.js";
import { freePort } from "./support/ports.js";
import { eventually, Relay, SECRET, TOKEN, WEBHOOKS_QUEUE, WEBHOOKS_TOKEN } from "./support/relay.js";

const REPLY = Buffer.of(255, 33);
const database = await newDatabase(migrationSql());
const relay = await Relay.start(database, WEBHOOKS_QUEUE);
after(() => relay.end());
const options = { queue: "customers", url: relay.url, token: WEBHOOKS_TOKEN };
const webhooks = new Webhooks(options);

/** A server that keeps its `requests`, and answers with its `status`, or else hangs up. */
async function newCustomer(t: TestContext, status?: number) {
  const customer = { status, url: "", requests: [] as [body: string, headers: Record<string, string>][] };
  customer.url = await serve(t, async (request, response) => {
    customer.requests.push([await text(request), request.headers as Record<string, string>]);
    if (customer.status) response.writeHead(customer.status).end(REPLY);
    else response.destroy();
  });
  return customer;
}

describe("the webhooks client", { concurrency: true }, () => {
  test("manages an endpoint", async (t) => {
    const [acme, customer] = [webhooks.tenant("acme/../é ?#%"), await newCustomer(t, 200)];
    const fields = { topics: ["invoice.*"], burst: 2, concurrency: 3, secret: SECRET };
    const made = await acme.create(customer.url, { ...fields, rate: "120/m", headers: { a: "1", b: "2" } });
    assert.deepEqual(made, { ...made, ...fields, rate: 2, headers: ["a", "b"], state: "active", disabledAt: null });
    assert.equal(await acme.secret(made.id), SECRET);

    const changed = await acme.update(made.id, { description: "é", headers: { a: null }, clear: ["concurrency"], url: null });
    assert.deepEqual([changed.description, changed.headers, changed.concurrency], ["é", ["b"], null]);
    assert.deepEqual([await acme.endpoints(), await acme.endpoint(made.id)], [[changed], changed]);

    const rotated = await acme.rotate(made.id);
    assert.ok(rotated.secret !== SECRET && Date.parse(rotated.oldSecretExpiresAt!) > Date.now());
    assert.ok((await acme.test(made.id, "invoice.paid")).delivered);
    for (const secret of [SECRET, rotated.secret]) {
      assert.equal((new Webhook(secret).verify(...customer.requests[0]) as { type: string }).type, "invoice.paid");
    }
    customer.status = 500;
    const failed = await acme.test(made.id);
    assert.deepEqual([failed.delivered, failed.status, failed.reply?.body], [false, 500, REPLY]);

    await assert.rejects(webhooks.tenant("é ?#%").delete(made.id), { name: "NotFound" });
    await acme.delete(made.id);
    assert.deepEqual(await acme.endpoints(), []);
  });

  test("lists, recovers and retries deliveries", async (t) => {
    const [acme, customer] = [webhooks.tenant("gone"), await newCustomer(t, 410)];
    const { id } = await acme.create(customer.url, { headers: { x_key: "1" } });
    const sent = await column(database, `
      select sendoff.enqueue('invoice.paid', n::text, tenant => 'gone', ordering_key => 'k') from generate_series(0, 1) n`);
    await eventually("it is disabled", async () => (await acme.endpoint(id)).disabledReason === "gone");
    await eventually("both are missed", async () => (await acme.deliveries(id)).items.filter((one) => one.missed).length === 2);
    const { items: [newer], next } = await acme.deliveries(id, { limit: 1, after: null });
    const { items: [older] } = await acme.deliveries(id, { after: next });
    assert.deepEqual([older.messageId, newer.messageId], sent);
    const { request, attempts: [attempt] } = await acme.delivery(id, older.id);
    assert.deepEqual([request?.body, request?.headers.x_key], [Buffer.from("0"), "***"]);
    assert.deepEqual([attempt.status, attempt.reply?.body], [410, REPLY]);
    await assert.rejects(acme.retry(id, older.id), { name: "Conflict", message: /enable it first/ });

    customer.status = 200;
    await acme.update(id, { disabled: false });
    const delivered = async () => (await acme.deliveries(id, { state: "delivered" })).items.length;
    assert.equal(await delivered(), 0);
    assert.equal((await acme.deliveries(id, { state: "missed" })).items.length, 2);
    assert.deepEqual(await acme.recover(id, new Date(Date.now() - 86_400_000)), { deliveries: 2, next: null });
    await eventually("both are delivered", async () => (await delivered()) === 2);
    customer.requests.length = 0;
    await acme.retry(id, newer.id);
    const again = await eventually("it comes again", () => customer.requests[0]);
    assert.equal(new Webhook(await acme.secret(id)).verify(...again), 1);
  });

  test("makes and revokes links", async () => {
    const acme = webhooks.tenant("linked");
    const [short] = await Promise.all([900, undefined, undefined].map((seconds) => acme.createPortalLink(seconds)));
    assert.ok(short.url.includes(short.token) && Date.parse(short.expiresAt) <= Date.now() + 900_000);
    assert.deepEqual([await acme.revokePortalLinks(short.id), await acme.revokePortalLinks()], [1, 2]);
  });

  test("types each refusal", async (t) => {
    const acme = webhooks.tenant("refused");
    await assert.rejects(acme.create("not a URL"), { name: "InvalidRequest", status: 400, field: "url" });
    const { id } = await acme.create((await newCustomer(t, 200)).url);
    await assert.rejects(async () => {
      for (let count = 0; count < 21; count++) await acme.test(id);
    }, { name: "TooFrequent" });
    await assert.rejects(new Webhooks({ ...options, token: TOKEN }).tenant("refused").endpoints(), { name: "RelayError", status: 403 });
    for (const name of [undefined as never, "", ".", ".."]) {
      assert.throws(() => webhooks.tenant(name), /tenant must be text/);
      await assert.rejects(acme.delete(name), /id must be text/);
    }
  });
});

for (const status of [undefined, 503]) {
  test(`a call passes a relay that is down, and is not repeated after ${status ?? "no answer"}`, async (t) => {
    t.mock.method(Math, "random", () => 0);
    const broken = await newCustomer(t, status);
    const acme = new Webhooks({ ...options, url: [`http://127.0.0.1:${await freePort()}`, broken.url, relay.url] }).tenant("moved");
    await assert.rejects(acme.createPortalLink(), { name: "RelayError", status });
    assert.deepEqual([await acme.revokePortalLinks(), broken.requests.length], [0, 1]);
  });
}
