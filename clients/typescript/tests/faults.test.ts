// Workers, relays and a database of this test's own, which are all killed while they work.

import assert from "node:assert/strict";
import { exec, spawn } from "node:child_process";
import { once } from "node:events";
import { createInterface } from "node:readline";
import { test } from "node:test";
import { promisify } from "node:util";

import { migrationSql } from "sendoff/migrations";

import { column } from "./support/environment.js";
import { end, eventually, pullQueue, Relay, TOKEN } from "./support/relay.js";

const [KEYS, STEPS, LOGGED_STEPS] = [400, 25, 8];
const SETTINGS = 'timeout = "2s"\nconcurrency = 200\nretry.max_backoff = "100ms"\nretry.max_attempts = "unlimited"';
const CONFIG = `lease = "2s"\n${pullQueue("counted", SETTINGS)}${pullQueue("logged", SETTINGS)}`;
const TABLES = `
  create table counters as select key, 0 as total, 0 as last from generate_series(1, ${KEYS}) key;
  create unique index on counters (key);
  create table runs (number bigint generated always as identity, key integer, step integer);`;
const enqueueAll = (topic: string, steps: number) => `
  select count(sendoff.enqueue('${topic}', json_build_object('key', key, 'step', step)::text, ordering_key => key::text))
  from (select * from generate_series(1, ${steps}) step, generate_series(1, ${KEYS}) key order by step) jobs;`;

test("under kill -9 and restarts of the database, 10,000 jobs add 10,000, and no key loses a job or its order", async (t) => {
  const server = spawn("./with-postgres", ["sh", "-c", 'echo "$DATABASE_URL $PG_CTL"; cat'], { stdio: ["pipe", "pipe", 2] });
  t.after(() => server.stdin!.end());
  const [line] = await once(createInterface(server.stdout!), "line");
  const [url, ...pgCtl] = (line as string).split(" ");
  await column(url, migrationSql() + TABLES);
  const relays = [await Relay.start(url, CONFIG), await Relay.start(url, CONFIG)];
  t.after(() => Promise.all(relays.map((relay) => relay.end())));
  await column(url, enqueueAll("counted", STEPS) + enqueueAll("logged", LOGGED_STEPS));

  const env = { DATABASE_URL: url, SENDOFF_URL: relays.map((relay) => relay.url).join(), SENDOFF_WORKER_TOKEN: TOKEN };
  const startWorker = () => spawn(process.execPath, ["build/support/faulty-worker.js"], { env, stdio: ["pipe", 2, 2] });
  const workers = [startWorker(), startWorker()];
  t.after(() => Promise.all(workers.map((worker) => end(worker, "SIGKILL"))));

  const killWorker = (at: number) => async () => {
    assert.equal(await end(workers[at], "SIGKILL"), null, "a worker ended by itself");
    workers[at] = startWorker();
  };
  const killRelay = (at: number) => () => relays[at].end().then(() => relays[at].start());
  const restartDatabase = (mode: string) => () => promisify(exec)(`${pgCtl.join(" ")} restart -m ${mode}`);
  const faults = [killWorker(0), killRelay(0), restartDatabase("immediate"), killWorker(1), killRelay(1), restartDatabase("fast")];

  const number = async (sql: string) => Number((await column(url, sql))[0]);
  const total = () => number("select sum(total) from counters");
  for (const fault of faults) {
    // Each fault meets work in progress.
    const before = await total();
    assert.ok(before < KEYS * STEPS, "the jobs ended before the faults");
    await eventually("more jobs are done", async () => (await total()) > before + 300);
    await fault();
  }
  // The view costs far more to read than the table.
  await eventually("all are counted", async () => (await total()) >= KEYS * STEPS);
  await eventually("all are delivered", async () => (await number("select sum(delivered) from sendoff.backlog")) === KEYS * (STEPS + LOGGED_STEPS));

  assert.equal(await total(), 10_000);
  assert.equal(await number(`select count(*) from counters where total = ${STEPS} and last = ${STEPS}`), KEYS);
  assert.equal(await number("select count(distinct (key, step)) from runs"), KEYS * LOGGED_STEPS);
  // Without `complete` a step may repeat, but none runs before the one ahead of it.
  const jumps = "select step - lag(step, 1, 0) over (partition by key order by number) as jump from runs";
  assert.equal(await number(`select count(*) from (${jumps}) runs where jump not in (0, 1)`), 0);
});
