// Runs graphile-worker for the benchmark, on the database in DATABASE_URL.
//
//   migrate        installs the schema
//   work SETTINGS  works until stdin closes; prints the time at which it began,
//                  then "NUMBER TIME" for each job that the no-op handler took
//
// Times are microseconds since 1970.

import { EventEmitter, once } from "node:events";
import { Logger, run, runMigrations } from "graphile-worker";
import { Pool } from "undici";

/** @import { Task, WorkerEvents } from "graphile-worker" */
/** @typedef {{ url: string | null, pollInterval: number }} Settings */

const HANDLER_CONCURRENCY = 24;
const HTTP_CONCURRENCY = 64;
const REPORT_DELAY_MS = 20;

const logger = new Logger(() => (level, message) => {
  if (level === "error") console.error(message);
});

const now = () => Math.round((performance.timeOrigin + performance.now()) * 1000);

/**
 * A task that only notes each arrival. Arrivals are printed in batches, to cost it little.
 * @returns {Task}
 */
function noteArrivals() {
  let lines = "";
  const print = () => {
    process.stdout.write(lines);
    lines = "";
  };
  return (payload) => {
    if (lines === "") setTimeout(print, REPORT_DELAY_MS);
    lines += `${/** @type {{ n: number }} */ (payload).n} ${now()}\n`;
  };
}

/**
 * A task that posts each payload over kept-alive connections.
 * @param {string} url
 * @returns {Task}
 */
function postTo(url) {
  const { origin, pathname: path } = new URL(url);
  const pool = new Pool(origin, { connections: HTTP_CONCURRENCY });
  const headers = { "content-type": "application/json" };
  return async (payload) => {
    const reply = await pool.request({ path, method: "POST", headers, body: JSON.stringify(payload) });
    await reply.body.dump();
    if (reply.statusCode !== 204) throw new Error(`the receiver answered ${reply.statusCode}`);
  };
}

/** @param {Settings} settings */
async function work({ url, pollInterval }) {
  const events = /** @type {WorkerEvents} */ (new EventEmitter());
  // By now Node has started, loaded its modules and checked the schema.
  events.once("pool:create", () => console.log(String(now())));
  const runner = await run({
    events,
    logger,
    noHandleSignals: true,
    taskList: { bench: url === null ? noteArrivals() : postTo(url) },
    preset: {
      worker: {
        concurrentJobs: url === null ? HANDLER_CONCURRENCY : HTTP_CONCURRENCY,
        maxPoolSize: 25,
        localQueue: { size: 500 },
        completeJobBatchDelay: 0,
        failJobBatchDelay: 0,
        pollInterval,
      },
    },
  });
  await once(process.stdin.resume(), "end");
  await runner.stop();
}

const [command, settings] = process.argv.slice(2);
await (command === "migrate" ? runMigrations({ logger }) : work(JSON.parse(settings)));
