// A worker keeps its claims through trouble, and acts on none that it has lost.

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:net";
import { after, describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { ClaimLost, Claims, Dead } from "sendoff";

import { freePort } from "./support/ports.js";
import { eventually, pullQueue, Relay, TOKEN } from "./support/relay.js";
import { blocking, HOLD, listen, LONGER_THAN_SHORT_MS, setUp, setUpQueues, SHORT } from "./support/working.js";

const shared = await setUpQueues({ moved: "", expiring: 'expire_after = "1h"', long: `${SHORT}\n${HOLD}`, lost: SHORT });
const { sql, relay, send, until, work } = shared;
const claims = new Claims({ url: relay.url, token: TOKEN });
after(shared.close);

describe("a worker in trouble", { concurrency: 6 }, () => {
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
    const own = { queue: "expiring", concurrency: 1, prefetch: 3 };
    const { jobs, handlers, started, finish } = blocking();
    work(t, own, handlers);
    await send("expiring");
    await started();
    const expiresAt = new Date(Date.now() + 4000);
    const longAgo = new Date(Number(expiresAt) - 3_600_000);
    const times = [{ expiresAt }, { createdAt: longAgo, availableAt: longAgo }, { expiresAt: new Date("2100") }];
    await send(...times.map((one) => ({ topic: "expiring", ...one })));
    await sleep(Number(expiresAt) + 500 - Date.now());
    finish();
    await eventually("all have ended", async () =>
      (await sql`select from sendoff.backlog where queue = 'expiring' and delivered + expired = 4`).length);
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
});
