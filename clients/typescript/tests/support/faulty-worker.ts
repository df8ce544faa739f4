// A worker process for faults.test.ts. It records each run of a job, with or without `complete`.

import pg from "pg";
import { complete, Worker } from "sendoff";

const pool = new pg.Pool({ connectionString: process.env.DATABASE_URL, max: 16 });
pool.on("error", () => {}).on("connect", (client) => client.on("error", () => {}));

const options = { concurrency: 32, onError() {} };
const fields = (payload: unknown) => Object.values(payload as { key: number; step: number });

const counting = new Worker({ ...options, queue: "counted" }, {
  async counted(job) {
    const client = await pool.connect();
    let broken = true;
    try {
      await client.query("begin");
      // A step out of its order leaves `last` behind for good.
      const text = "update counters set total = total + 1, last = case when last + 1 = $2 then $2 else last end where key = $1";
      await client.query(text, fields(job.json()));
      await complete(client, job);
      await client.query("commit");
      broken = false;
    } finally {
      client.release(broken);
    }
  },
});
const logging = new Worker({ ...options, queue: "logged" }, {
  logged: (job) => pool.query("insert into runs (key, step) values ($1, $2)", fields(job.json())),
});

// The test's end closes this pipe, however the test ends.
process.stdin.resume().on("end", () => process.exit());
await Promise.all([counting.run(), logging.run()]);
