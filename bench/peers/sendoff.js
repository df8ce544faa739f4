// Runs one worker of Sendoff's own package for the benchmark, on the relay in SENDOFF_URL.
// It reads SENDOFF_WORKER_TOKEN and SENDOFF_QUEUE too. Build the package first, with `npm ci` in its folder.

import { Worker } from "../../clients/typescript/dist/index.js";
import { noteArrival, noteStart, runCommand, toldToStop } from "./protocol.js";

/** The queue's own `concurrency` should be twice this, since a claim is open until its outcome is recorded. */
const CONCURRENCY = 5000;

/** @param {{ concurrency?: number } | null} settings */
async function work(settings) {
  const worker = new Worker(
    { queue: process.env.SENDOFF_QUEUE ?? "", concurrency: settings?.concurrency ?? CONCURRENCY },
    { "*": (job) => noteArrival(job.json()) },
  );
  noteStart();
  toldToStop().then(worker.stop);
  await worker.run();
}

await runCommand({ work });
