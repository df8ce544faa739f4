import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdtempSync, readdirSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { test } from "node:test";
import { pathToFileURL } from "node:url";

import { SCHEMA_VERSION } from "sendoff/migrations";

import { CHECKOUT, column, newDatabase } from "./support/environment.js";

// The driver comes from the tests' own modules, so that the project holds nothing but Sendoff.
const APPLICATION = `
  import pg from "${import.meta.resolve("pg")}";
  import { enqueue } from "sendoff";
  import { enqueued } from "sendoff/testing";

  const client = new pg.Client(process.argv[2]);
  await client.connect();
  await client.query("begin");
  await enqueue(client, "installed", { works: true });
  console.log(String((await enqueued(client))[0].payload));
  await client.end();`;

const run = (cwd: string, program: string, ...args: string[]) =>
  execFileSync(program, args, { cwd, encoding: "utf8", stdio: "pipe", maxBuffer: Infinity }).trim();

const SOURCES: Record<string, (project: string) => string> = {
  "a tarball": (project) => `./${run(project, "npm", "pack", "--silent", `${CHECKOUT}/clients/typescript`)}`,
  // This installs the last commit, and not the working tree.
  "a git URL": () => `git+${pathToFileURL(CHECKOUT)}#${run(CHECKOUT, "git", "rev-parse", "HEAD")}::path:clients/typescript`,
};

for (const [name, source] of Object.entries(SOURCES)) {
  test(`the package installs from ${name}, alone, and works`, async (t) => {
    const project = mkdtempSync(`${tmpdir()}/sendoff-`);
    t.after(() => rmSync(project, { recursive: true }));
    writeFileSync(`${project}/package.json`, "{}");
    writeFileSync(`${project}/app.mjs`, APPLICATION);
    run(project, "npm", "install", "--no-audit", "--no-fund", source(project));
    assert.deepEqual(readdirSync(`${project}/node_modules`).filter((one) => !one.startsWith(".")), ["sendoff"]);

    const url = await newDatabase(run(project, "node", "-p", 'require("sendoff/migrations").migrationSql()'));
    assert.deepEqual(await column(url, "select max(version) from sendoff.migrations"), [SCHEMA_VERSION]);
    assert.equal(run(project, "node", "app.mjs", url), '{"works":true}');
  });
}
