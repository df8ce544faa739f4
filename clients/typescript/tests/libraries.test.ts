// One suite, which runs on every library.

import assert from "node:assert/strict";
import { after, describe, test } from "node:test";
import { inspect } from "node:util";

import * as sendoff from "sendoff";
import { cancel, enqueue, enqueueMany, Receiver, reschedule, type Transaction, type Message } from "sendoff";
import { migrationSql } from "sendoff/migrations";
import { enqueued, signedRequest } from "sendoff/testing";

import { column, copyDatabase, newDatabase, newSecret } from "./support/environment.js";
import { LIBRARIES } from "./support/libraries.js";
import { newMessage, read } from "./support/message.js";

const AWKWARD = `a "b" \\ {c,d} $1 ? :e 'f' NULL é☃`;
const FIELDS = {
  orderingKey: AWKWARD,
  idempotencyKey: "NULL",
  metadata: { snake_key: AWKWARD, camelKey: "" },
  contentType: "application/vnd.shop+json",
  payloadVersion: 3,
  availableAt: "2031-01-02T03:04:05.000006Z",
  expiresAt: "2032-01-02T03:04:05.000007Z",
  createdAt: "1969-12-31T23:59:59.123456Z",
};
const secret = newSecret();
const template = await newDatabase(`${migrationSql()} ${migrationSql({ schema: "other" })} create table effects (id text)`);

for (const [name, connect] of Object.entries(LIBRARIES)) {
  describe(name, async () => {
    const url = await copyDatabase(template);
    const { database, pool, transaction, run, close } = connect(url);
    after(close);

    const stored = async (topic: string, schema = "sendoff") =>
      (await column(url, `select from ${schema}.log where topic = '${topic}'`)).length;
    const effects = async ({ id }: Message) => (await column(url, `select from effects where id = '${id}'`)).length;
    const effect = (tx: unknown, message: Message) => run(tx as Transaction, `insert into effects values ('${message.id}')`);

    test("a message exists only once its transaction commits", async () => {
      await transaction(async (tx) => {
        await enqueue(tx, "kept", {});
        assert.equal(await stored("kept"), 0);
      });
      const failing = transaction(async (tx) => {
        await enqueue(tx, "dropped", {});
        await enqueueMany(tx, [{ topic: "dropped", payload: {} }]);
        throw new Error("changed my mind");
      });
      await assert.rejects(failing, /changed my mind/);
      assert.deepEqual([await stored("kept"), await stored("dropped")], [1, 0]);
      const topics = (committed: boolean) =>
        transaction(async (tx) => (await enqueued(tx, { committed })).map((one) => one.topic));
      assert.deepEqual([await topics(false), await topics(true)], [[], ["kept"]]);
    });

    test("a pool is refused, and so is a transaction that has ended", async () => {
      await assert.rejects(enqueue(pool, "stray", {}), sendoff.TransactionError);
      await assert.rejects(enqueueMany(pool, []), sendoff.TransactionError);
      await assert.rejects(cancel(pool, "id"), sendoff.TransactionError);
      const { ended } = await transaction(async (tx) => ({ ended: tx }));
      await assert.rejects(enqueue(ended, "stray", {}), /transaction/i);
      assert.equal(await stored("stray"), 0);
    });

    test("every field is stored unaltered, alone and in a batch", () =>
      transaction(async (tx) => {
        const [one, many] = ["one", "many"].map((id) => ({ ...FIELDS, id, tenant: `${id}'s` }));
        assert.equal(await enqueue(tx, AWKWARD, { a_b: AWKWARD }, one), "one");
        await enqueueMany(tx, [{ ...many, topic: AWKWARD, payload: { a_b: AWKWARD } }]);
        const rest = { topic: AWKWARD, payload: Buffer.from(JSON.stringify({ a_b: AWKWARD })), queue: "test", attempt: 1, claim: null };
        assert.deepEqual(
          (await enqueued(tx)).map((message) => ({ ...message, json: message.json() })),
          [one, many].map((fields, at) => ({ ...fields, ...rest, sequence: BigInt(at + 1), json: { a_b: AWKWARD } })),
        );
      }));

    test("bytes stay bytes, and other payloads are JSON", () =>
      transaction(async (tx) => {
        const payloads = [Uint8Array.of(9, 0, 255).subarray(1), new ArrayBuffer(0), "é", null, [1]];
        for (const payload of payloads) await enqueue(tx, "kinds", payload);
        await enqueueMany(tx, payloads.map((payload) => ({ topic: "kinds", payload })));
        const expected = [
          ...[Buffer.of(0, 255), Buffer.of()].map((bytes) => [bytes, "application/octet-stream"]),
          ...['"é"', "null", "[1]"].map((json) => [Buffer.from(json), "application/json"]),
        ];
        assert.deepEqual((await enqueued(tx)).map((one) => [one.payload, one.contentType]), [...expected, ...expected]);
      }));

    test("a repeated key gives the first id, within its scope", () =>
      transaction(async (tx) => {
        const key = { idempotencyKey: "k", idempotencyScope: "shared" };
        const first = await enqueue(tx, "a", 1, key);
        assert.equal(await enqueue(tx, "b", 2, { ...key, ifDuplicate: "ignore" }), first);
        const batch = [{ topic: "c", payload: 3, id: "fresh" }, { topic: "c", payload: 3, ...key }];
        assert.deepEqual(await enqueueMany(tx, batch, { ifDuplicate: "ignore" }), [
          { id: "fresh", duplicate: false },
          { id: first, duplicate: true },
        ]);
        assert.deepEqual(await enqueueMany(tx, []), []);
      }));

    test("cancel and reschedule answer, and take effect", () =>
      transaction(async (tx) => {
        const [moved, withdrawn] = [await enqueue(tx, "later", 1), await enqueue(tx, "later", 2)];
        assert.equal(await reschedule(tx, moved, new Date("2040-01-01T00:00:00.5Z")), "rescheduled");
        assert.equal(await cancel(tx, withdrawn), "cancelled");
        assert.equal(await reschedule(tx, withdrawn, new Date()), "too_late");
        assert.equal(await cancel(tx, "nobody"), "not_found");
        const left = (await enqueued(tx)).map((one) => [one.id, one.availableAt]);
        assert.deepEqual(left, [[moved, "2040-01-01T00:00:00.500000Z"]]);
      }));

    test("every call can use a schema of another name", async () => {
      const other = { schema: "other" };
      await transaction(async (tx) => {
        const id = await enqueue(tx, "apart", 1, other);
        const [second] = await enqueueMany(tx, [{ topic: "apart", payload: 2 }], other);
        assert.equal(await reschedule(tx, id, new Date(), other), "rescheduled");
        assert.equal(await cancel(tx, second.id, other), "cancelled");
        assert.deepEqual((await enqueued(tx, other)).map((one) => one.id), [id]);
      });
      assert.deepEqual([await stored("apart"), await stored("apart", "other")], [0, 2]);
      const message = newMessage();
      for (const schema of ["other", "sendoff"]) {
        const { fetch } = new Receiver({ database, consumer: "apart", secret, schema }, effect);
        assert.equal(await read(fetch(signedRequest(message, secret))), "200 new");
      }
    });

    test("refusals are typed, and do not quote the payload", async () => {
      await transaction((tx) => enqueue(tx, "taken", "private", { id: "taken", idempotencyKey: "taken" }));
      const cases = [
        [sendoff.InvalidMessage, "SD011", "ordering_key", { orderingKey: "k".repeat(256) }],
        [sendoff.InvalidMessage, "SD023", "tenant", { tenant: "t".repeat(256) }],
        [sendoff.DuplicateId, "SD017", "id", { id: "taken" }],
        [sendoff.IdempotencyConflict, "SD018", "idempotency_key", { idempotencyKey: "taken" }],
        [sendoff.DuplicateKey, "SD019", "idempotency_key", { idempotencyKey: "taken", ifDuplicate: "error" }],
      ] as const;
      for (const [type, code, field, options] of cases) {
        const error = await transaction((tx) => enqueue(tx, "taken", "private too", options)).catch((error) => error);
        assert.ok(error instanceof type, inspect(error));
        assert.deepEqual([error.name, error.sqlstate, error.field], [type.name, code, field]);
        assert.doesNotMatch(error.message, /select/);
        assert.doesNotMatch(inspect(error, { depth: null }), /private/);
      }
      await assert.rejects(transaction((tx) => enqueue(tx, "t", undefined)), { sqlstate: "SD003" });
      await assert.rejects(transaction((tx) => enqueueMany(tx, [{ topic: "t", payload: undefined }])), { sqlstate: "SD003" });
    });

    test("a burst gives one message", () =>
      transaction(async (tx) => {
        const fields = { tenant: "acme", metadata: { a: AWKWARD }, orderingKey: "o", payloadVersion: 2 };
        const burst = { key: AWKWARD, schema: "other" };
        await sendoff.debounce(tx, "json", 1, { ...burst, ...fields, waitSeconds: 3600 });
        const id = await sendoff.debounce(tx, "json", 2, { ...burst, ...fields, waitSeconds: 30 * 3600 + 1e-7 });
        await sendoff.debounce(tx, "bytes", Buffer.of(255), { ...burst, waitSeconds: 3600, maxWaitSeconds: 7200 });
        const [last, bytes, ...more] = await enqueued(tx, { schema: burst.schema });
        assert.deepEqual(last, { ...last, ...fields, id, payload: Buffer.from("2"), expiresAt: null });
        assert.deepEqual([bytes.payload, bytes.orderingKey, more], [Buffer.of(255), AWKWARD, []]);
        assert.equal(Math.round((Date.parse(last.availableAt!) - Date.now()) / 3_600_000), 30);
      }));

    test("a schedule is put and deleted", async () => {
      const other = { schema: "other" };
      const fields = { timezone: "Asia/Kolkata", missed: "all", tenant: "acme", orderingKey: "o", expireAfterSeconds: 1.5 } as const;
      await transaction(async (tx) => {
        await sendoff.putSchedule(tx, "digest", "@daily", "t", undefined, other);
        const tick = await sendoff.putSchedule(tx, "digest", "0 9 * * *", "t", ["é"], { ...fields, ...other, metadata: { a: "b" } });
        assert.match(tick, /T03:30:00.000000Z$/);
      });
      const settings = "concat_ws(' ', payload, metadata, missed, tenant, ordering_key, expire_after)";
      assert.deepEqual(await column(url, `select ${settings} from other.stored_schedules`), ['["é"] {"a": "b"} all acme o 00:00:01.5']);
      for (const answer of [true, false]) assert.equal(await transaction((tx) => sendoff.deleteSchedule(tx, "digest", other)), answer);
    });

    test("a table is captured", () =>
      transaction(async (tx) => {
        await run(tx, 'create table "Rows" (id int primary key, a int, b text)');
        await run(tx, `insert into "Rows" values (1, 2, 'acme')`);
        const options = { columns: ["a"], tenantColumn: "b", sendExisting: true };
        assert.equal(await sendoff.capture(tx, '"Rows"', "some", { ...options, operations: ["insert"] }), 1);
        await run(tx, 'update "Rows" set a = 3');
        assert.equal(await sendoff.capture(tx, '"Rows"', "all"), 0);
        await run(tx, 'update "Rows" set a = 4');
        for (const answer of [true, false]) assert.equal(await sendoff.uncapture(tx, '"Rows"'), answer);
        await run(tx, 'delete from "Rows"');
        assert.deepEqual((await enqueued(tx)).map((one) => [one.topic, one.tenant, (one.json() as { new: object }).new]), [
          ["some.inserted", "acme", { a: 2 }],
          ["all.updated", null, { id: 1, a: 4, b: "acme" }],
        ]);
      }));

    test("each call has typed errors", async () => {
      await column(url, "select sendoff.put_schedule('filed', '@yearly', 't'); update sendoff.stored_schedules set declared = true");
      const burst = { key: "k", waitSeconds: 2 };
      const cases: [typeof sendoff.Refused, string, (tx: Transaction) => Promise<unknown>][] = [
        [sendoff.InvalidReply, "SD061", (tx) => sendoff.complete(tx, "token", { reply: "x".repeat(2 ** 20) })],
        [sendoff.InvalidMessage, "SD075", (tx) => enqueue(tx, "t", 1, { expiresAt: "infinity" })],
        [sendoff.InvalidMessage, "SD077", (tx) => sendoff.debounce(tx, "t", 1, { ...burst, waitSeconds: -1 })],
        [sendoff.InvalidMessage, "SD078", (tx) => sendoff.debounce(tx, "t", 1, { ...burst, maxWaitSeconds: 1 })],
        [sendoff.InvalidSchedule, "SD081", (tx) => sendoff.putSchedule(tx, "n", "often", "t")],
        [sendoff.DeclaredSchedule, "SD085", (tx) => sendoff.deleteSchedule(tx, "filed")],
        [sendoff.InvalidCapture, "SD086", (tx) => sendoff.capture(tx, "effects", "t")],
      ];
      for (const [{ name }, sqlstate, work] of cases) await assert.rejects(transaction(work), { name, sqlstate });
    });

    test("other errors stay the library's own", async () => {
      const error = await transaction((tx) => enqueue(tx, "t", 1, { schema: "absent" })).catch((error) => error);
      assert.match(error.message, /schema "absent" does not exist/);
      assert.ok(!(error instanceof sendoff.Refused));
    });

    test("a message that arrives three times at once is applied once", async () => {
      const { fetch } = new Receiver({ database, consumer: "once", secret }, effect);
      const message = newMessage();
      const replies = await Promise.all([1, 2, 3].map(() => read(fetch(signedRequest(message, secret)))));
      assert.deepEqual(replies.sort(), ["200 duplicate", "200 duplicate", "200 new"]);
      assert.equal(await effects(message), 1);
    });

    test("apply joins the caller's transaction, and leaves nothing of a failure in it", async () => {
      const options = { database, consumer: "applying", secret };
      const [receiver, message] = [new Receiver(options, effect), newMessage()];
      const failing = new Receiver(options, (tx, one) => effect(tx, one).then(() => Promise.reject(new Error("no"))));
      await transaction((tx) => assert.rejects(failing.apply(tx as never, message), /no/));
      await transaction(async (tx) => {
        assert.equal(await receiver.apply(tx as never, message), "new");
        assert.equal(await receiver.apply(tx as never, message), "duplicate");
        assert.equal(await effects(message), 0);
      });
      assert.equal(await effects(message), 1);
      await assert.rejects(receiver.apply(pool as never, newMessage()), sendoff.TransactionError);
    });

    test("a handler that fails, hides an SQL error or rolls back commits nothing", async () => {
      const errors: unknown[] = [];
      const options = { database, consumer: "failing", secret, onError: (error: unknown) => errors.push(error) };
      const message = newMessage();
      const failures = [
        () => Promise.reject(new Error("private")),
        (tx: Transaction) => run(tx, "select 1 / 0").then(null, () => "hidden"),
        (tx: Transaction) => run(tx, "rollback"),
        (tx: Transaction) => ("rollback" in tx ? tx.rollback() : run(tx, "rollback")),
      ];
      for (const fail of failures) {
        const { fetch } = new Receiver(options, (tx, message) => effect(tx, message).then(() => fail(tx as Transaction)));
        assert.equal(await read(fetch(signedRequest(message, secret))), "500 the receiver failed; see its log");
      }
      assert.deepEqual([errors.length, await effects(message)], [failures.length, 0]);
      assert.equal(await read(new Receiver(options, effect).fetch(signedRequest(message, secret))), "200 new");
      assert.equal(await effects(message), 1);
    });
  });
}
