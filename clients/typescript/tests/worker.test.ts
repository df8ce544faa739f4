// A worker gives jobs to its handlers, and records their outcomes.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { after, describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import tls from "node:tls";

import * as sendoff from "sendoff";
import { Dead, Discard, type Handlers, type Job, Retry, Snooze, Worker } from "sendoff";
import { runHandler } from "sendoff/testing";

import { CHECKOUT, serve } from "./support/environment.js";
import { newMessage } from "./support/message.js";
import { eventually, TOKEN } from "./support/relay.js";
import { blocking, fail, forward, HOLD, listen, setUp, setUpQueues } from "./support/working.js";

const shared = await setUpQueues({
  outcomes: HOLD,
  flood: "concurrency = 20000",
  bounded: "",
  idle: "",
  asked: 'delivered_topic = "answered"\ndelivered_payload = "reply"',
  answered: "",
  secure: "",
});
const { sql, relay, send, until, work } = shared;
after(shared.close);

describe("a worker", { concurrency: 6 }, () => {
  test("gives a handler every field", async (t) => {
    const own = await setUp('[queues.all]\ntopics = ["*"]\npull = {}');
    t.after(own.close);
    const vectors = Object.values(JSON.parse(readFileSync(`${CHECKOUT}/clients/vectors.json`, "utf8")).messages);
    const camel = (name: string) => name.replace(/_(.)/g, (_, letter: string) => letter.toUpperCase());
    const messages = (vectors as Record<string, string>[]).map(({ payload_base64, ...fields }) => ({
      ...Object.fromEntries(Object.entries(fields).map(([name, value]) => [camel(name), value])),
      id: fields.id,
      expiresAt: fields.tenant && "2100-01-01T00:00:00.000001Z",
      payload: Buffer.from(payload_base64, "base64"),
    }));
    await own.send(...messages);
    const jobs = new Map<string, Job>();
    const { worker } = own.work(t, { queue: "all" }, { "*": (job) => jobs.set(job.id, job) });
    await eventually("all arrive", () => jobs.size === messages.length);
    await worker.stop();
    for (const { id, sequence } of await own.sql`select id, sequence from sendoff.attempts`) {
      assert.equal(jobs.get(id)!.sequence, BigInt(sequence));
    }
    for (const message of messages) {
      const job = jobs.get(message.id)!;
      if (job.contentType === "application/json") assert.deepEqual(job.json(), JSON.parse(String(message.payload)));
      assert.deepEqual({ ...job, payload: job.payload }, { ...job, ...message, queue: "all", attempt: 1 });
    }
  });

  test("records each outcome, with any reason", async (t) => {
    const attempts: Record<string, number[]> = {};
    const firstTime = (error: Error) => (job: Job) => {
      if ((attempts[job.topic] ??= []).push(job.attempt) === 1) throw error;
    };
    const cases: [string, sendoff.JobHandler, string, RegExp?][] = [
      ["retry", firstTime(new Retry("busy")), "delivered"],
      ["snooze", firstTime(new Snooze(0.01)), "delivered"],
      ["later", fail(new Retry("busy", { afterSeconds: 3600 })), "retrying", /busy/],
      ["release", firstTime(new sendoff.Release()), "delivered"],
      ["discard", fail(new Discard("not needed")), "discarded"],
      ["returned", () => new Dead("returned"), "dead", /returned/],
      ["dead", fail(new Dead(`\0\ud800 no ${"😀".repeat(3 << 20)}`)), "dead", /no 😀/],
      ["error", fail(new TypeError("oops")), "unknown", /TypeError: oops/],
      ["textless", fail(Object.create(null)), "unknown", /no text/],
      ["wait", () => fail(new Snooze(NaN))(), "unknown", /a wait must be/],
      ["generator", async function* () {}, "unknown", /returned a generator/],
      ["returnedError", async () => new Error("oops"), "unknown", /Error: oops/],
      ["class", () => Retry, "unknown", /the class Retry/],
      ["json", (job) => job.json(), "dead", /not JSON/],
    ];
    await send(...cases.map(([name]) => ({ topic: `outcomes.${name}`, payload: Buffer.from("private") })));
    const handlers = Object.fromEntries(cases.map(([name, handler]) => [`outcomes.${name}`, handler]));
    const { errors } = work(t, { queue: "outcomes" }, handlers);
    const rows = await until("outcomes", ...cases.map(([, , state]) => state));
    for (const [at, [, , , reason]] of cases.entries()) if (reason) assert.match(rows[at].last_error, reason);
    assert.deepEqual(attempts, { "outcomes.retry": [1, 2], "outcomes.snooze": [1, 1], "outcomes.release": [1, 1] });
    assert.equal(errors.length, 6);

    const [{ id }] = await send("outcomes.new");
    const unhandled = () => sql`select from sendoff.messages where id = ${id} and last_error like '%no handler%outcomes.new%'`;
    await eventually("it is retried", async () => (await unhandled()).length);
  });

  test("splits outcomes that would not fit in one call", async (t) => {
    const count = 1600;
    await send(...Array<string>(count).fill("flood"));
    const { handlers, started, finish } = blocking();
    const dead = fail(new Dead("語".repeat(1000)));
    const { errors } = work(t, { queue: "flood", concurrency: 12_000 }, { flood: (job) => handlers["*"](job).then(dead) });
    await started(count);
    finish();
    await until("flood", ...Array<string>(count).fill("dead"));
    assert.deepEqual(errors, []);
  });

  test("passes on replies, however many large ones end at once", async (t) => {
    const replies = [null, "\ud800", ...Array<string>(6).fill("語".repeat(300_000))];
    await send(...replies.map((_, at) => ({ topic: "asked", payload: at })));
    const { handlers, started, finish } = blocking();
    const answer = (job: Job) => new sendoff.Delivered({ reply: replies[job.json() as number] });
    const { errors } = work(t, { queue: "asked" }, {
      asked: (job) => handlers["*"](job).then(() => answer(job)),
      "asked.completing": (job) => sql.begin((tx) => sendoff.complete(tx, job, { reply: { in: "transaction" } })),
    });
    await started(replies.length);
    finish();
    const answers: unknown[] = [];
    work(t, { queue: "answered" }, { answered: (job) => answers.push(job.json()) });
    await eventually("all are answered", () => answers.length === replies.length);
    assert.deepEqual([answers.sort(), errors], [replies.sort(), []]);
    await send("asked.completing");
    await eventually("the last is answered", () => answers.length > replies.length);
    assert.deepEqual(answers.at(-1), { in: "transaction" });
    assert.throws(() => new sendoff.Delivered({ reply: "a".repeat(1 << 20) }), /1 MiB/);
  });

  test("claims only as many as it can run", async (t) => {
    await send(...Array<string>(30).fill("bounded"));
    const { handlers, started, finish } = blocking();
    let [running, most] = [0, 0];
    work(t, { queue: "bounded", concurrency: 3 }, {
      async bounded(job) {
        most = Math.max(most, ++running);
        await handlers["*"](job).then(() => sleep(Math.random() * 10));
        running--;
      },
    });
    await started(3);
    await until("bounded", ...Array<string>(3).fill("in_flight"), ...Array<string>(27).fill("pending"));
    finish();
    await until("bounded", ...Array<string>(30).fill("delivered"));
    assert.equal(most, 3);
  });

  test("reaches a relay through TLS, if it trusts the certificate", async (t) => {
    const options = "req -x509 -newkey ed25519 -nodes -keyout - -subj /CN=relay -addext subjectAltName=IP:127.0.0.1";
    const pem = execFileSync("openssl", options.split(" "), { stdio: "pipe" });
    const proxy = tls.createServer({ key: pem, cert: pem, allowHalfOpen: true }, (near) => forward(relay, near));
    const url = `https://127.0.0.1:${await listen(t, proxy)}`;
    const wary = work(t, { queue: "secure", url }, { secure: () => assert.fail() });
    await eventually("it refuses", () => /self.signed/.test(String(wary.errors)));
    await send("secure");
    const { errors, worker } = work(t, { queue: "secure", url, tls: { ca: pem } }, { secure() {} });
    await until("secure", "delivered");
    await worker.stop();
    assert.deepEqual(errors, []);
  });

  test("ends at once if its token, queue or URL is wrong", async (t) => {
    const page = await serve(t, (_, response) => response.end("<html>"));
    const cases = [[{ token: "w".repeat(40) }, 401, "RelayError"], [{ queue: "absent" }, 404, "NotFound"], [{ url: page }, 200, "RelayError"]] as const;
    for (const [options, status, name] of cases) {
      await assert.rejects(work(t, { queue: "idle", ...options }, { idle() {} }).ended, { name, status });
    }
  });
});

test("bad settings are refused at once", async () => {
  const make = (options: object, handlers: object = { a() {} }) =>
    () => new Worker({ queue: "q", url: relay.url, token: TOKEN, ...options }, handlers as Handlers);
  for (const url of [[], "", "relay:8080", "http://me:secret@127.0.0.1"]) await assert.rejects(make({ url })().run(), /url/);
  for (const token of ["", "two words", "é"]) await assert.rejects(make({ token })().run(), /token/);
  for (const queue of [undefined, "", "a/b"]) assert.throws(make({ queue }), /queue/);
  for (const concurrency of [0, 1.5, NaN]) assert.throws(make({ concurrency }), /concurrency/);
  assert.throws(make({ prefetch: -1 }), /prefetch/);
  assert.throws(make({ graceSeconds: -1 }), /graceSeconds/);
  for (const handlers of [{}, { a: undefined }]) assert.throws(make({}, handlers), /function for each topic/);
});

test("runHandler gives a handler's outcome, and throws its errors", async () => {
  const message = newMessage({ payload: Buffer.from("private") });
  const run = async (handler: sendoff.JobHandler, topic = "orders.*") =>
    (await runHandler(new Worker({ queue: "q" }, { [topic]: handler }), message)).kind;
  assert.equal(await run((job) => assert.equal(job.payload, message.payload)), "delivered");
  assert.equal(await run(fail(new Snooze(5))), "snooze");
  assert.equal(await run((job) => job.json()), "dead");
  assert.equal(await run(() => {}, "other"), "retry");
  await assert.rejects(run((job) => sendoff.complete(sql as never, job)), sendoff.TransactionError);
  assert.equal(await sql.begin((tx) => run((job) => sendoff.complete(tx, job))), "delivered");
});

test("a topic goes to its own handler, or else to the most specific pattern", async () => {
  const { patterns, chosen } = JSON.parse(readFileSync(`${CHECKOUT}/clients/vectors.json`, "utf8")).handlers;
  const worker = new Worker({ queue: "q" }, Object.fromEntries(patterns.map((one: string) => [one, () => new Discard(one)])));
  for (const [topic, pattern] of Object.entries(chosen)) assert.equal((await runHandler(worker, newMessage({ topic }))).reason, pattern);
});
