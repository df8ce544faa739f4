// Pulls the same messages from the queue in sendoff.toml, and applies each once.
// It reads DATABASE_URL, SENDOFF_URL and SENDOFF_WORKER_TOKEN.

import { complete, Worker } from "sendoff";

import { earnPoints, reportBalance } from "./accounts.js";
import { sql } from "./database.js";

/** @type {(effect: typeof earnPoints) => import("sendoff").JobHandler} */
const once = (effect) => (job) =>
  sql.begin(async (tx) => {
    await effect(tx, job.json());
    await complete(tx, job);
  });

const handlers = { "points.earned": once(earnPoints), "balance.reported": once(reportBalance) };
await new Worker({ queue: "accounts" }, handlers).run();
await sql.end();
