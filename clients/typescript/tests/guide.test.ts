// Runs the examples of docs/typescript.md.

import assert from "node:assert/strict";
import { readdirSync } from "node:fs";
import { after, test } from "node:test";

import knex from "knex";
import postgres from "postgres";
import { signedRequest } from "sendoff/testing";

import { column, newDatabase, newSecret, serve } from "./support/environment.js";
import { newMessage, read } from "./support/message.js";

const url = await newDatabase("create table orders (id integer); create table shipments (order_id integer)");
const secret = newSecret();
Object.assign(process.env, { DATABASE_URL: url, SECRET: secret });

const examples = {
  "migration.ts": await import("./guide/migration.js"),
  "orders.ts": await import("./guide/orders.js"),
  "reminders.ts": await import("./guide/reminders.js"),
  "shipping.ts": await import("./guide/shipping.js"),
  "hono.ts": await import("./guide/hono.js"),
  "orders.test.ts": await import("./guide/orders.test.js"),
};
const [sql, db] = [postgres(url), knex({ client: "pg", connection: url })];
after(() => Promise.all([sql.end(), db.destroy(), examples["shipping.ts"].database.end()]));
await db.transaction(async (trx) => await examples["migration.ts"].up(trx));

test("no example is left out", () => {
  assert.deepEqual(readdirSync("guide").sort(), Object.keys(examples).sort());
});

test("the reminders are rescheduled and cancelled", async () => {
  const answers = await sql.begin((tx) => examples["reminders.ts"].remind(tx, new Date("2100"), new Date("2101")));
  assert.deepEqual(answers, ["rescheduled", "cancelled"]);
});

test("orders are shipped through the user's test, Express and Hono", async (t) => {
  await sql.begin((tx) => examples["orders.test.ts"].anOrderIsShipped(tx, secret));
  const base = await serve(t, examples["shipping.ts"].app);
  const request = (order: number) =>
    signedRequest(newMessage({ payload: Buffer.from(JSON.stringify({ order })) }), secret, `${base}/orders`);
  assert.equal(await read(fetch(request(43))), "200 new");
  assert.equal(await read(examples["hono.ts"].app.fetch(request(44))), "200 new");
  assert.deepEqual(await column(url, "select order_id from shipments order by 1"), [42, 43, 44]);
});
