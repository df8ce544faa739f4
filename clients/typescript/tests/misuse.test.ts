// Mistakes that plain JavaScript allows. Each is refused before a database or a relay is asked.

import assert from "node:assert/strict";
import { test } from "node:test";

import * as sendoff from "sendoff";
import { migrationSql } from "sendoff/migrations";
import { enqueued } from "sendoff/testing";
import { Webhooks } from "sendoff/webhooks";

import { newSecret } from "./support/environment.js";

const tx = null as never;
const relay = { url: "http://127.0.0.1:1", token: "token" };
const tenant = new Webhooks({ ...relay, queue: "q" }).tenant("acme");
const refused = (call: () => unknown, message: RegExp) => assert.rejects(async () => call(), { name: "TypeError", message }, String(call));

test("an unknown option is named", async () => {
  const [odd, secret] = [{ odd: 1 } as object, newSecret()];
  const calls = [
    () => sendoff.enqueue(tx, "x", 1, odd),
    () => sendoff.enqueueMany(tx, [], odd),
    () => sendoff.enqueueMany(tx, [{ topic: "x", payload: 1, ...odd }]),
    () => sendoff.debounce(tx, "x", 1, { key: "k", waitSeconds: 1, ...odd }),
    () => sendoff.cancel(tx, "id", odd),
    () => sendoff.reschedule(tx, "id", new Date(), odd),
    () => sendoff.putSchedule(tx, "name", "* * * * *", "x", 1, odd),
    () => sendoff.deleteSchedule(tx, "name", odd),
    () => sendoff.capture(tx, "table", "x", odd),
    () => sendoff.uncapture(tx, "table", odd),
    () => sendoff.complete(tx, "token", odd),
    () => new sendoff.Worker({ queue: "q", ...odd }, { x() {} }),
    () => new sendoff.Claims({ ...relay, ...odd }),
    () => new sendoff.Delivered(odd),
    () => new sendoff.Retry("busy", odd),
    () => new sendoff.Verifier({ secret, ...odd }),
    () => new sendoff.Receiver({ database: tx, consumer: "c", secret, ...odd }, () => {}),
    () => new Webhooks({ ...relay, queue: "q", ...odd }),
    () => tenant.deliveries("id", odd),
    () => migrationSql(odd),
    () => enqueued(tx, odd),
  ];
  for (const call of calls) await refused(call, /^unknown option "odd": the options are \w/);
  await refused(() => sendoff.enqueue(tx, "x", 1, { ordering_key: "k" } as object), /"ordering_key": write orderingKey/);
  await refused(() => new sendoff.Retry("busy", 60 as never), /afterSeconds; got Number/);
});

test("SENDOFF_URL may have spaces and spare commas, and no query", async (t) => {
  t.after(() => delete process.env.SENDOFF_URL);
  const claims = (url: string) => () => {
    process.env.SENDOFF_URL = url;
    return new sendoff.Claims({ token: "token" });
  };
  assert.doesNotThrow(claims(`${relay.url}, ${relay.url},`));
  await refused(claims(""), /set SENDOFF_URL/);
  await refused(claims(`${relay.url}?a=b`), /no password or query/);
});

test("a value that would lose its contents is refused", async () => {
  const values = { Promise: Promise.resolve(1), Map: new Map([["a", "b"]]), Set: new Set([1]), Error: new Error("oops") };
  for (const [kind, value] of Object.entries(values) as [string, never][]) {
    const calls = [
      () => sendoff.enqueue(tx, "x", value),
      () => sendoff.enqueue(tx, "x", { deep: [value] }),
      () => sendoff.enqueue(tx, "x", 1, { metadata: value }),
      () => sendoff.enqueueMany(tx, [{ topic: "x", payload: value }]),
      () => sendoff.debounce(tx, "x", value, { key: "k", waitSeconds: 1 }),
      () => sendoff.putSchedule(tx, "name", "* * * * *", "x", value),
      () => sendoff.complete(tx, "token", { reply: value }),
      () => new sendoff.Delivered({ reply: value }),
      () => tenant.update("id", { headers: value }),
    ];
    for (const call of calls) await refused(call, new RegExp(`type ${kind}, which JSON cannot hold`));
  }
  await refused(() => sendoff.enqueue(tx, "x", { sql: "select 1", then() {} }), /await it/);
  await refused(() => sendoff.enqueue(tx, "x", 1, { orderingKey: values.Promise as never }), /got Promise/);
  const sound = { empty: {}, instance: new (class {})(), at: new Date(0), none: null, text: "{}" };
  assert.equal(new sendoff.Delivered({ reply: sound }).reply, JSON.stringify(sound));
});
