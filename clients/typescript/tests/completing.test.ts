// Outcomes that commit with their effects, and those of a receiver that answers later.

import assert from "node:assert/strict";
import { after, describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import * as sendoff from "sendoff";
import { ClaimLost, Claims, Dead, type Job, Retry } from "sendoff";

import { serve } from "./support/environment.js";
import { LIBRARIES } from "./support/libraries.js";
import { eventually, SECRET, TOKEN } from "./support/relay.js";
import { fail, HOLD, LONGER_THAN_SHORT_MS, setUp, setUpQueues, SHORT } from "./support/working.js";

const shared = await setUpQueues(Object.fromEntries(Object.keys(LIBRARIES).map((_, at) => [`library${at}`, ""])));
const { sql, relay, send, until, work } = shared;
const claims = new Claims({ url: relay.url, token: TOKEN });
after(shared.close);

describe("a claim", { concurrency: 6 }, () => {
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
