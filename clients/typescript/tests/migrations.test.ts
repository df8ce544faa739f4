import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { test } from "node:test";

import pg from "pg";
import { enqueue, NeedsRepair } from "sendoff";
import { migrationSql, SCHEMA_VERSION } from "sendoff/migrations";

import { CHECKOUT, column, newDatabase, required } from "./support/environment.js";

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
  const first = readFileSync(`${CHECKOUT}/crates/schema/versions/1.sql`, "utf8");
  const url = await newDatabase(`create schema sendoff; ${first} insert into sendoff.migrations (version) values (1)`);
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
