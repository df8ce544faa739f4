// Runs the examples of docs/typescript.md and the README.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { readdirSync, readFileSync } from "node:fs";
import { after, test } from "node:test";

import { getRequestListener } from "@hono/node-server";
import knex from "knex";
import postgres from "postgres";
import { enqueue } from "sendoff";
import { enqueued, signedRequest } from "sendoff/testing";

import { CHECKOUT, column, newDatabase, serve } from "./support/environment.js";
import { newMessage, read } from "./support/message.js";
import { end, eventually, pullQueue, Relay, SECRET as secret, TOKEN, WEBHOOKS_QUEUE, WEBHOOKS_TOKEN } from "./support/relay.js";

const url = await newDatabase("create table orders (id integer primary key); create table shipments (order_id integer);" +
  "create table accounts as select 'open' as id, 0 as points");
const relay = await Relay.create(url);
Object.assign(process.env, { DATABASE_URL: url, SECRET: secret, SENDOFF_URL: relay.url, SENDOFF_WORKER_TOKEN: TOKEN });
process.env.SENDOFF_WEBHOOKS_TOKEN = WEBHOOKS_TOKEN;

const examples = {
  "readme.ts": await import("./guide/readme.js"),
  "migration.ts": await import("./guide/migration.js"),
  "orders.ts": await import("./guide/orders.js"),
  "reminders.ts": await import("./guide/reminders.js"),
  "timing.ts": await import("./guide/timing.js"),
  "capture.ts": await import("./guide/capture.js"),
  "customers.ts": await import("./guide/customers.js"),
  "shipping.ts": await import("./guide/shipping.js"),
  "hono.ts": await import("./guide/hono.js"),
  "orders.test.ts": await import("./guide/orders.test.js"),
  "points.ts": await import("./guide/points.js"),
  "points.test.ts": await import("./guide/points.test.js"),
  "accept.ts": await import("./guide/accept.js"),
  "encode.ts": await import("./guide/encode.js"),
  "worker.ts": "build/guide/worker.js",
};
const [sql, db] = [postgres(url), knex({ client: "pg", connection: url })];
after(() => Promise.all([sql.end(), db.destroy(), examples["points.ts"].sql.end(), examples["shipping.ts"].database.end()]));
await db.transaction(async (trx) => await examples["migration.ts"].up(trx));

test("no example is left out", () => {
  assert.deepEqual(readdirSync("guide").sort(), Object.keys(examples).sort());
});

test("the README's example enqueues a message", () =>
  sql.begin(async (tx) => {
    await examples["readme.ts"].refund(tx);
    const messages = (await enqueued(tx)).map((one) => [one.topic, one.orderingKey, one.json()]);
    assert.deepEqual(messages, [["refunds.due", "customer-7", { ticket: 91 }]]);
  }));

test("the reminders are rescheduled and cancelled", async () => {
  const answers = await sql.begin((tx) => examples["reminders.ts"].remind(tx, new Date("2100"), new Date("2101")));
  assert.deepEqual(answers, ["rescheduled", "cancelled"]);
});

test("a message expires, a burst is debounced and a schedule is put", () =>
  sql.begin(async (tx) => {
    assert.equal(await examples["timing.ts"].later(tx), true);
    const messages = (await enqueued(tx)).map((one) => [one.topic, one.expiresAt !== null]);
    assert.deepEqual(messages, [["sms.login", true], ["search.reindex", false]]);
  }));

test("a migration captures a table, and undoes that", async () => {
  for (const [step, topics] of [["up", ["changes.orders"]], ["down", []]] as const) {
    await db.transaction(async (trx) => await examples["capture.ts"][step](trx));
    assert.deepEqual(await column(url, "select topic from sendoff.captures"), topics);
  }
});

test("a customer subscribes, and gets a link", async (t) => {
  await relay.start(WEBHOOKS_QUEUE);
  t.after(() => relay.end("SIGTERM"));
  const customer = await serve(t, (_, response) => response.end());
  assert.match(await examples["customers.ts"].subscribe("acme", customer), /^whsec_/);
  assert.match(await examples["customers.ts"].portalUrl("acme"), /portal_/);
});

test("orders are shipped through the user's test, Express and Hono", async (t) => {
  await sql.begin((tx) => examples["orders.test.ts"].anOrderIsShipped(tx, secret));
  const base = await serve(t, examples["shipping.ts"].app);
  const request = (order: number) =>
    signedRequest(newMessage({ payload: Buffer.from(JSON.stringify({ order })) }), secret, `${base}/orders`);
  assert.equal(await read(fetch(request(43))), "200 new");
  assert.equal(await read(examples["hono.ts"].app.fetch(request(44))), "200 new");
  assert.deepEqual(await column(url, "select order_id from shipments order by 1"), [42, 43, 44]);

  const { database } = examples["shipping.ts"];
  const { rows } = await database.query("select pg_backend_pid() as pid");
  const before = database.totalCount;
  await column(url, `select pg_terminate_backend(${rows[0].pid})`);
  await eventually("the pool drops its idle connection", () => database.totalCount < before);
  assert.equal(await read(fetch(request(45))), "200 new");
});

test("the workers and the receiver that replies first deliver their messages", async (t) => {
  const video = /```toml\n([^`]+)/.exec(readFileSync(`${CHECKOUT}/docs/typescript.md`, "utf8"))![1];
  const base = await serve(t, getRequestListener(examples["accept.ts"].accept));
  const http = `http = { url = "${base}", secret = { env = "SECRET" }, async_on = [202] }`;
  await relay.start(`${video}${pullQueue("points")}[queues.accepted]\ntopics = ["video.*"]\n${http}`);
  const child = spawn("node", [examples["worker.ts"]], { stdio: [0, 2, 2] });
  const { worker } = examples["points.ts"];
  t.after(() => worker.stop().then(() => Promise.all([end(child, "SIGKILL"), relay.end()])));
  void worker.serve();
  await sql.begin(async (tx) => {
    await examples["points.test.ts"].aClosedAccountEarnsNothing(tx);
    await enqueue(tx, "points.earned", { account: "open", points: 7 });
    await enqueue(tx, "video.uploaded", { file: "cat.mov" });
  });
  await eventually("each queue delivers one", async () => (await sql`select from sendoff.backlog where delivered = 1`).count === 3);
  assert.deepEqual(await column(url, "select points from accounts"), [7]);
  assert.equal(await end(child, "SIGTERM"), 0);
});
