// A database, a relay and workers, for the tests that run a worker in this process.

import { once } from "node:events";
import { type AddressInfo, connect, type Server, type Socket } from "node:net";
import type { TestContext } from "node:test";

import postgres from "postgres";
import * as sendoff from "sendoff";
import { type Handlers, type Job, type NewMessage, Worker, type WorkerOptions } from "sendoff";
import { migrationSql } from "sendoff/migrations";

import { copyDatabase, newDatabase } from "./environment.js";
import { eventually, pullQueue, Relay, TOKEN } from "./relay.js";

export const HOLD = 'on_unknown = "hold"';
export const SHORT = 'timeout = "3s"';
export const LONGER_THAN_SHORT_MS = 5000;

const template = await newDatabase(`${migrationSql()} create table effects (id text)`);

/** A database and a relay for these queues. */
export async function setUp(config: string) {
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

/** The same, for pulled queues with these names and settings. */
export const setUpQueues = (queues: Record<string, string>) =>
  setUp(Object.entries(queues).map(([name, settings]) => pullQueue(name, settings)).join(""));

/** A handler that waits until it is let go. */
export function blocking() {
  const jobs: Job[] = [];
  let finish = () => {};
  const finished = new Promise<void>((resolve) => (finish = resolve));
  const started = (count = 1) => eventually("the jobs start", () => jobs.length >= count);
  return { jobs, finish, started, handlers: { "*": (job: Job) => (jobs.push(job), finished) } };
}

export const fail = (error: unknown) => () => Promise.reject(error);

/** Joins a proxy's client to the relay, and returns the relay's end. */
export function forward(relay: Relay, near: Socket): Socket {
  const far = connect(Number(new URL(relay.url).port), "127.0.0.1").on("error", () => near.destroy());
  near.on("error", () => far.destroy()).pipe(far).pipe(near);
  return far;
}

export async function listen(t: TestContext, server: Server): Promise<number> {
  await once(server.listen(0, "127.0.0.1").unref(), "listening");
  t.after(() => void server.close());
  return (server.address() as AddressInfo).port;
}
