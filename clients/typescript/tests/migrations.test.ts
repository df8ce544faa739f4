import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdirSync, mkdtempSync, readFileSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { resolve } from "node:path";
import { test } from "node:test";

import pg from "pg";
import { enqueue, NeedsRepair } from "sendoff";
import { migrationSql, SCHEMA_VERSION } from "sendoff/migrations";

import { CHECKOUT, column, newDatabase, required } from "./support/environment.js";

const read = (path: string) => readFileSync(`${CHECKOUT}/${path}`, "utf8");
const VERSION_1 = `create schema sendoff; ${read("crates/schema/versions/1.sql")} insert into sendoff.migrations (version) values (1);`;

/** Each tool's files, and the commands that install the schema as the guide says. */
const TOOLS: Record<string, Record<string, string>> = {
  Knex: {
    "knexfile.js": 'export default { client: "pg", connection: process.env.DATABASE_URL };',
    "migrations/0001_sendoff.js": readFileSync("build/guide/migration.js", "utf8"),
    commands: "npx knex migrate:latest",
  },
  Drizzle: {
    "drizzle.config.js": 'export default { dialect: "postgresql", schema: "schema.js", dbCredentials: { url: process.env.DATABASE_URL } };',
    "schema.js": "export {};",
    commands: /npx drizzle-kit generate[^`]+/.exec(read("docs/typescript.md"))![0],
  },
};
const FUNCTIONS = "select prosrc from pg_proc where pronamespace = 'sendoff'::regnamespace order by 1";

for (const [fromVersion, before] of ["", VERSION_1].entries()) {
  const direct = await newDatabase(before);
  await column(direct, migrationSql({ fromVersion }));

  for (const [tool, files] of Object.entries(TOOLS)) {
    test(`${tool} migrates from version ${fromVersion}, and changes no character of a function`, async (t) => {
      const cwd = mkdtempSync(`${tmpdir()}/sendoff-`);
      t.after(() => rmSync(cwd, { recursive: true }));
      mkdirSync(`${cwd}/migrations`);
      symlinkSync(resolve("node_modules"), `${cwd}/node_modules`);
      for (const [name, text] of Object.entries({ ...files, "package.json": '{ "type": "module" }' })) {
        writeFileSync(`${cwd}/${name}`, text.replace("migrationSql()", `migrationSql({ fromVersion: ${fromVersion} })`));
      }
      const url = await newDatabase(before);
      execFileSync("sh", ["-e", "commands"], { cwd, env: { ...process.env, DATABASE_URL: url, npm_config_offline: "true" } });
      assert.deepEqual(await column(url, FUNCTIONS), await column(direct, FUNCTIONS));
    });
  }
}

test("the SQL is what the command prints, from every version", () => {
  for (const schema of ["sendoff", "other"]) {
    for (let from = 0; from <= SCHEMA_VERSION; from++) {
      const args = ["migrate", "--print", "--from", String(from), "--schema", schema];
      const printed = execFileSync(required("SENDOFF_BIN"), args, { encoding: "utf8", maxBuffer: Infinity });
      assert.ok(printed === migrationSql({ fromVersion: from, schema }), `${args.join(" ")} differs; is SENDOFF_BIN from this commit?`);
    }
  }
});

test("an upgrade takes version 1 to the newest, and does nothing a second time", async () => {
  const url = await newDatabase(VERSION_1);
  for (const time of ["first", "second"]) {
    await column(url, migrationSql({ fromVersion: 1 }));
    assert.deepEqual(await column(url, "select max(version) from sendoff.migrations"), [SCHEMA_VERSION], time);
  }
});

test("an incomplete copy asks for repair", async (t) => {
  const dump = execFileSync("pg_dump", ["--schema-only", await newDatabase(migrationSql())], { maxBuffer: Infinity });
  const url = await newDatabase();
  execFileSync("psql", [url, "--quiet", "--set=ON_ERROR_STOP=1"], { input: dump });
  const client = new pg.Client(url);
  await client.connect();
  t.after(() => client.end());
  await client.query("begin");
  await assert.rejects(enqueue(client, "t", 1), NeedsRepair);
});

test("a bad version or name is refused", () => {
  for (const from of [-1, 0.5, SCHEMA_VERSION + 1]) assert.throws(() => migrationSql({ fromVersion: from }), RangeError);
  for (const schema of ["", "public", "pg_x", "Capital", 'a"b', "a\n", "a".repeat(51)]) {
    for (const from of [0, 1]) assert.throws(() => migrationSql({ schema, fromVersion: from }), /cannot name/);
  }
});
