// A worker that is told to stop.

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:net";
import { after, describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { type Job } from "sendoff";

import { blocking, forward, HOLD, listen, setUpQueues } from "./support/working.js";

const shared = await setUpQueues({ stopped: HOLD, late: HOLD, grace: HOLD, idle: "" });
const { relay, send, until, work } = shared;
after(shared.close);

describe("a stopping worker", { concurrency: 6 }, () => {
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
      forward(relay, near).prependListener("data", (chunk) => chunk.includes('"token"') && void worker.stop());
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

  test("stops while it waits, with nothing to report", async (t) => {
    for (const waitMs of [0, 200]) {
      const { worker, errors } = work(t, { queue: "idle" }, { idle() {} });
      if (waitMs) await sleep(waitMs);
      await worker.stop();
      await assert.rejects(worker.serve(), /only once/);
      assert.deepEqual(errors, []);
    }
  });
});
