// A worker in this process, on a real relay.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { type AddressInfo, connect, createServer, type Server, type Socket } from "node:net";
import { after, describe, test, type TestContext } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import tls from "node:tls";

import postgres from "postgres";
import * as sendoff from "sendoff";
import { ClaimLost, Claims, Dead, Discard, Retry, Snooze, Worker } from "sendoff";
import type { Handlers, Job, NewMessage, WorkerOptions } from "sendoff";
import { migrationSql } from "sendoff/migrations";
import { runHandler } from "sendoff/testing";

import { CHECKOUT, copyDatabase, newDatabase, serve } from "./support/environment.js";
import { LIBRARIES } from "./support/libraries.js";
import { newMessage } from "./support/message.js";
import { freePort } from "./support/ports.js";
import { eventually, pullQueue, Relay, SECRET, TOKEN } from "./support/relay.js";

const HOLD = 'on_unknown = "hold"';
const SHORT = 'timeout = "3s"';
const LONGER_THAN_SHORT_MS = 5000;
const QUEUES = {
  routed: "",
  outcomes: HOLD,
  flood: "concurrency = 20000",
  bounded: "",
  long: `${SHORT}\n${HOLD}`,
  lost: SHORT,
  stopped: HOLD,
  late: HOLD,
  grace: HOLD,
  idle: "",
  expiring: "",
  moved: "",
  asked: 'delivered_topic = "answered"\ndelivered_payload = "reply"',
  answered: "",
  secure: "",
  ...Object.fromEntries(Object.keys(LIBRARIES).map((_, at) => [`library${at}`, ""])),
};

const template = await newDatabase(`${migrationSql()} create table effects (id text)`);

/** A database and a relay for these queues. */
async function setUp(config: string) {
  const url = await copyDatabase(template);
  const [sql, relay] = [postgres(url, { max: 3 }), await Relay.start(url, config)];
  const rows = (queue: string) => sql`
    select sequence, state, last_error from sendoff.messages where queue = ${queue} union all
    select sequence, outcome, reason from sendoff.attempts where queue = ${queue} and outcome in ('delivered', 'discarded')
    order by sequence`;
  return {
    url,
    sql,
    relay,
    close: () => Promise.all([relay.end(), sql.end()]),
    send: (...messages: (string | Partial<NewMessage>)[]) =>
      sql.begin((tx) => {
        const fields = messages.map((one) => (typeof one === "string" ? { topic: one } : one));
        return sendoff.enqueueMany(tx, fields.map((one) => ({ topic: "", payload: {}, ...one })));
      }),
    /** Waits until the queue's messages have these states, and returns their rows. */
    until: (queue: string, ...states: string[]) =>
      eventually(`${queue} has ${states.slice(0, 20)}`, async () => {
        const found = await rows(queue);
        return String(found.map((row) => row.state)) === String(states) ? found : null;
      }),
    work(t: TestContext, options: WorkerOptions, handlers: Handlers) {
      const errors: unknown[] = [];
      const onError = (error: unknown) => errors.push(error);
      const worker = new Worker({ url: relay.url, token: TOKEN, onError, ...options }, handlers);
      const ended = worker.serve();
      t.after(worker.stop);
      return { worker, errors, ended };
    },
  };
}

/** A handler that waits until it is let go. */
function blocking() {
  const jobs: Job[] = [];
  let finish = () => {};
  const finished = new Promise<void>((resolve) => (finish = resolve));
  const started = (count = 1) => eventually("the jobs start", () => jobs.length >= count);
  return { jobs, finish, started, handlers: { "*": (job: Job) => (jobs.push(job), finished) } };
}

const fail = (error: unknown) => () => Promise.reject(error);

const shared = await setUp(Object.entries(QUEUES).map(([name, settings]) => pullQueue(name, settings)).join(""));
const { sql, relay, send, until, work } = shared;
const claims = new Claims({ url: relay.url, token: TOKEN });
after(shared.close);

/** Joins a proxy's client to the relay, and returns the relay's end. */
function forward(near: Socket): Socket {
  const far = connect(Number(new URL(relay.url).port), "127.0.0.1").on("error", () => near.destroy());
  near.on("error", () => far.destroy()).pipe(far).pipe(near);
  return far;
}

async function listen(t: TestContext, server: Server): Promise<number> {
  await once(server.listen(0, "127.0.0.1").unref(), "listening");
  t.after(() => void server.close());
  return (server.address() as AddressInfo).port;
}

describe("a worker", { concurrency: 6 }, () => {
  test("while idle, leaves a relay that is silent, and says so", async (t) => {
    const silent = `http://127.0.0.1:${await listen(t, createServer((socket) => socket.resume()))}`;
    const random = t.mock.method(Math, "random", () => 0);
    const { errors } = work(t, { queue: "moved", url: [silent, relay.url] }, { moved() {} });
    random.mock.restore();
    await send("moved");
    await until("moved", "delivered");
    assert.match(String(errors[0]), /moved to .*claim did not answer: nothing came in 10000 ms/);
  });

  test("does not start a prefetched job whose message has expired", async (t) => {
    const own = { queue: "expiring", concurrency: 1, prefetch: 2 };
    const { jobs, handlers, started, finish } = blocking();
    work(t, own, handlers);
    await send("expiring");
    await started();
    const expiresAt = new Date(Date.now() + 4000);
    await send({ topic: "expiring", expiresAt }, { topic: "expiring", expiresAt: new Date("2100") });
    await sleep(Number(expiresAt) + 200 - Date.now());
    finish();
    await eventually("all have ended", async () =>
      (await sql`select from sendoff.backlog where queue = 'expiring' and delivered + expired = 3`).length);
    assert.deepEqual(jobs.map((job) => job.expiresAt?.slice(0, 4)), [undefined, "2100"]);
  });

  test("keeps a job that outlasts the queue's timeout", async (t) => {
    await send("long");
    const { errors } = work(t, { queue: "long" }, { long: (job) => sleep(LONGER_THAN_SHORT_MS, null, { signal: job.signal }) });
    await until("long", "delivered");
    assert.deepEqual(errors, []);
  });

  test("keeps a job through three deploys and an outage, and settles it when a relay is back", async (t) => {
    const config = `lease = "3s"\n${pullQueue("deploys", `timeout = "8s"\n${HOLD}`)}`;
    const own = await setUp(config);
    const relays = [own.relay, await Relay.start(own.url, config)];
    t.after(() => Promise.all([own.close(), relays[1].end()]));
    const { jobs, handlers, started, finish } = blocking();
    const url = [`http://127.0.0.1:${await freePort()}`, ...relays.map((one) => one.url)];
    const { errors, worker } = own.work(t, { queue: "deploys", url }, handlers);
    await own.send("deploys");
    await started();
    const outlasted = sleep(9000);
    for (const deployed of [...relays, relays[0]]) {
      assert.equal(await deployed.end("SIGTERM"), 0);
      await deployed.start();
    }
    await outlasted;
    await Promise.all(relays.map((one) => one.end()));
    finish();
    await eventually("a settle fails", () => /claims\/settle did not answer/.test(String(errors)));
    await relays[1].start();
    await own.until("deploys", "delivered");
    await worker.stop();
    assert.deepEqual(jobs.map((job) => job.signal.aborted), [false]);
  });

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

  test("chooses a topic's own handler, or else the longest pattern", async (t) => {
    const topics = ["routed.a", "routed.ab", "routed.b", "routed.(x)\ny", "routed"];
    await send(...topics);
    const taken: Record<string, string> = {};
    const patterns = ["*", "routed.*", "routed.a*", "routed.a", "routed.(*)*y"];
    work(t, { queue: "routed" }, Object.fromEntries(patterns.map((one) => [one, (job: Job) => (taken[job.topic] = one)])));
    await until("routed", ...topics.map(() => "delivered"));
    assert.deepEqual(topics.map((topic) => taken[topic]), ["routed.a", "routed.a*", "routed.*", "routed.(*)*y", "*"]);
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

  test("tells a handler that its claim is lost", async (t) => {
    await send("lost");
    const { jobs, handlers, started, finish } = blocking();
    const { errors, worker } = work(t, { queue: "lost" }, handlers);
    await started();
    const aborted = once(jobs[0].signal, "abort");
    assert.equal(await claims.settle(jobs[0].token, new Dead("taken away")), true);
    await aborted;
    assert.ok(jobs[0].signal.reason instanceof ClaimLost);
    finish();
    await worker.stop();
    assert.deepEqual(errors.map((error) => error instanceof ClaimLost), [true]);
    await until("lost", "dead");
  });

  test("on stop, finishes what has started and releases the rest", async (t) => {
    await send("stopped", "stopped", "stopped");
    await until("stopped", "pending", "pending", "pending");
    const { worker, ended } = work(t, { queue: "stopped", concurrency: 1, prefetch: 2 }, {
      stopped: () => until("stopped", "in_flight", "in_flight", "in_flight").then(() => (void worker.stop(), sleep(200))),
    });
    await ended;
    const attempts: number[] = [];
    work(t, { queue: "stopped" }, { stopped: (job) => attempts.push(job.attempt) });
    await until("stopped", "delivered", "delivered", "delivered");
    assert.deepEqual(attempts, [1, 1]);
  });

  test("on stop, releases claims that are on their way to it", async (t) => {
    // This proxy stops the worker once it has an answer with a claim, and only then passes that on.
    const proxy = createServer({ allowHalfOpen: true }, (near) => {
      forward(near).prependListener("data", (chunk) => chunk.includes('"token"') && void worker.stop());
    });
    const url = `http://127.0.0.1:${await listen(t, proxy)}`;
    const { worker, ended, errors } = work(t, { queue: "late", url }, { late: () => assert.fail() });
    await send("late");
    await ended;
    const [next] = await Promise.all([
      new Promise<Job>((late) => work(t, { queue: "late" }, { late })),
      until("late", "delivered"),
    ]);
    assert.deepEqual([next.attempt, errors], [1, []]);
  });

  test("aborts handlers when the grace runs out, and leaves the claim of one that goes on", async (t) => {
    await send("grace.heeds", "grace.returns", "grace.ignores");
    const { handlers, started, jobs } = blocking();
    const { worker, errors } = work(t, { queue: "grace", graceSeconds: 0.1 }, {
      "grace.heeds": (job) => (jobs.push(job), sleep(600_000, null, { signal: job.signal })),
      "grace.returns": (job) => (jobs.push(job), once(job.signal, "abort")),
      "grace.ignores": handlers["*"],
    });
    await started(3);
    await worker.stop();
    await until("grace", "unknown", "unknown", "in_flight");
    assert.match(String(errors), /stopped with 1 claims open/);
  });

  test("reaches a relay through TLS, if it trusts the certificate", async (t) => {
    const options = "req -x509 -newkey ed25519 -nodes -keyout - -subj /CN=relay -addext subjectAltName=IP:127.0.0.1";
    const pem = execFileSync("openssl", options.split(" "), { stdio: "pipe" });
    const proxy = tls.createServer({ key: pem, cert: pem, allowHalfOpen: true }, forward);
    const url = `https://127.0.0.1:${await listen(t, proxy)}`;
    const wary = work(t, { queue: "secure", url }, { secure: () => assert.fail() });
    await eventually("it refuses", () => /self.signed/.test(String(wary.errors)));
    await send("secure");
    const { errors, worker } = work(t, { queue: "secure", url, tls: { ca: pem } }, { secure() {} });
    await until("secure", "delivered");
    await worker.stop();
    assert.deepEqual(errors, []);
  });

  test("moves to another relay when its own is frozen", async (t) => {
    const config = `lease = "1s"\n${pullQueue("frozen", `timeout = "6s"\n${HOLD}`)}`;
    const own = await setUp(config);
    const other = await Relay.start(own.url, config);
    t.after(() => Promise.all([own.close(), other.end()]));
    await other.end("SIGTERM");
    await own.send("frozen");
    const { jobs, handlers, started, finish } = blocking();
    own.work(t, { queue: "frozen", concurrency: 1, url: [own.relay.url, other.url] }, handlers);
    await started();
    await other.start();
    own.relay.process.kill("SIGSTOP");
    await sleep(8000);
    finish();
    await own.until("frozen", "delivered");
    assert.deepEqual(jobs.map((job) => job.signal.aborted), [false]);
  });

  test("stops while it waits, with nothing to report", async (t) => {
    for (const waitMs of [0, 200]) {
      const { worker, errors } = work(t, { queue: "idle" }, { idle() {} });
      if (waitMs) await sleep(waitMs);
      await worker.stop();
      await assert.rejects(worker.serve(), /only once/);
      assert.deepEqual(errors, []);
    }
  });

  test("ends at once if its token, queue or URL is wrong", async (t) => {
    const page = await serve(t, (_, response) => response.end("<html>"));
    const cases = [[{ token: "w".repeat(40) }, 401, "RelayError"], [{ queue: "absent" }, 404, "NotFound"], [{ url: page }, 200, "RelayError"]] as const;
    for (const [options, status, name] of cases) {
      await assert.rejects(work(t, { queue: "idle", ...options }, { idle() {} }).ended, { name, status });
    }
  });

  for (const [at, [name, connect]] of Object.entries(LIBRARIES).entries()) {
    test(`completes with ${name} only if the transaction commits`, async (t) => {
      const [queue, { transaction, run, pool, close }] = [`library${at}`, connect(shared.url)];
      t.after(close);
      await send({ topic: queue, id: queue });
      const refusals: unknown[] = [];
      const complete = (job: Job, then: (tx: sendoff.Transaction) => unknown = () => {}) =>
        transaction(async (tx) => {
          await run(tx, `insert into effects values ('${queue}')`);
          await sendoff.complete(tx, job);
          await then(tx);
        });
      const steps = [
        (job: Job) => sendoff.complete(pool, job),
        (job: Job) => complete(job, fail(new Retry("not yet"))),
        // The handler returns as if all were well.
        (job: Job) => complete(job, (tx) => run(tx, "select 1 / 0").then(null, () => {})).catch(() => {}),
        async (job: Job) => {
          await claims.settle(job.token, new Retry());
          await complete(job).catch((error) => refusals.push(error, job.signal.reason));
        },
        (job: Job) => complete(job).then(fail(new Dead("too late to matter"))),
      ];
      const { errors } = work(t, { queue, concurrency: 1 }, { [queue]: (job) => steps.shift()!(job) });
      await until(queue, "delivered");
      assert.equal(steps.length, 0);
      assert.equal((await sql`select from effects where id = ${queue}`).length, 1);
      assert.ok(errors[0] instanceof sendoff.TransactionError);
      assert.deepEqual(refusals.map((error) => error instanceof ClaimLost), [true, true]);
    });
  }

  test("a receiver extends, settles and completes the claims that it accepts", async (t) => {
    const [verifier, tokens] = [new sendoff.Verifier({ secret: SECRET }), new Map<string, string>()];
    const url = await serve(t, async (request, response) => {
      const { id, claim } = await verifier.verify(request.headers, request);
      response.writeHead(202).end(() => tokens.set(id, claim!));
    });
    const http = `http = { url = "${url}", secret = { env = "SECRET" }, async_on = [202] }`;
    const own = await setUp(`[queues.slow]\ntopics = ["slow"]\n${SHORT}\n${HOLD}\n${http}`);
    t.after(own.close);
    await own.send(...["a", "b", "c"].map((id) => ({ topic: "slow", id })));
    await eventually("all are accepted", () => tokens.size === 3);
    const ownClaims = new Claims({ url: own.relay.url, token: TOKEN });
    for (const token of tokens.values()) assert.equal(await ownClaims.extend(token, 600), true);
    await sleep(LONGER_THAN_SHORT_MS);
    assert.equal(await ownClaims.settle(tokens.get("a")!), true);
    assert.equal(await ownClaims.settle(tokens.get("b")!, new Dead("no")), true);
    await own.sql.begin((tx) => sendoff.complete(tx, tokens.get("c")!));
    await own.until("slow", "delivered", "dead", "delivered");
    assert.deepEqual([await ownClaims.extend(tokens.get("a")!), await ownClaims.settle("foreign")], [false, false]);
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
