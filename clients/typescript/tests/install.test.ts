// Installs examples/node outside the checkout, as a user would, and runs it.

import assert from "node:assert/strict";
import { execFile, spawn } from "node:child_process";
import { cpSync, mkdtempSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { promisify } from "node:util";

import { CHECKOUT, column, newDatabase } from "./support/environment.js";
import { freePort } from "./support/ports.js";
import { end, eventually, Relay, SECRET, TOKEN } from "./support/relay.js";

const run = async (cwd: string, [program, ...args]: string[], env = process.env) =>
  (await promisify(execFile)(program, args, { cwd, env })).stdout.trim();
const example = (path: string) => readFileSync(`${CHECKOUT}/examples/${path}`, "utf8");

const SOURCES: Record<string, (project: string) => Promise<string>> = {
  // The package is built already, and other tests are using that build.
  "a tarball": async (project) =>
    `./${await run(project, ["npm", "pack", "--silent", "--ignore-scripts", `${CHECKOUT}/clients/typescript`])}`,
  // This installs the last commit, and not the working tree.
  "a git URL": async () =>
    `git+${pathToFileURL(CHECKOUT)}#${await run(CHECKOUT, ["git", "rev-parse", "HEAD"])}::path:clients/typescript`,
};

for (const [name, source] of Object.entries(SOURCES)) {
  test(`the example runs with the package from ${name}`, async (t) => {
    const project = mkdtempSync(`${tmpdir()}/sendoff-`);
    t.after(() => rmSync(project, { recursive: true }));
    cpSync(`${CHECKOUT}/examples/node`, project, { recursive: true, filter: (path) => !/node_modules$|\.json$/.test(path) });
    writeFileSync(`${project}/package.json`, '{ "type": "module" }');
    const driver = `postgres@${JSON.parse(example("node/package-lock.json")).packages["node_modules/postgres"].version}`;
    await run(project, ["npm", "install", await source(project), driver]);
    assert.deepEqual(readdirSync(`${project}/node_modules`).filter((one) => !one.startsWith(".")), ["postgres", "sendoff"]);

    const [url, port] = [await newDatabase(example("accounts/tables.sql")), String(await freePort())];
    const env = { ...process.env, DATABASE_URL: url, WEBHOOK_SECRET: SECRET, PORT: port, SENDOFF_WORKER_TOKEN: TOKEN };
    await run(project, ["node", "migrate.js"], env);
    // One relay has both queues, so each purchase counts twice.
    const pushed = example("accounts/sendoff.toml").replaceAll(".accounts", ".pushed").replace("8080", port);
    const relay = await Relay.start(url, example("node/sendoff.toml") + pushed.replace("WEBHOOK_SECRET", "SECRET"));
    const start = (file: string) => spawn("node", [file], { cwd: project, env: { ...env, SENDOFF_URL: relay.url }, stdio: [0, "ignore", 2] });
    const [worker, consumer] = [start("worker.js"), start("consumer.js")];
    t.after(() => Promise.all([relay.end(), end(worker, "SIGKILL"), end(consumer, "SIGKILL")]));

    for (const points of ["3", "4"]) await run(project, ["node", "producer.js", "zoë's", points], env);
    await eventually("all are delivered", async () => (await column(url, "select from sendoff.backlog where delivered = 2")).length === 2);
    assert.deepEqual(await column(url, "select points::int from accounts"), [14]);
    assert.equal(await end(worker, "SIGTERM"), 0);
  });
}
