// Starts a new `dist` with the SQL of the Rust crates, so that the package keeps no copy of its own.
// The SQL goes in modules and not in files, which a bundler would leave behind.

import { mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";

const read = (path) => readFileSync(`../../crates/${path}`, "utf8");

/** Joins a folder's files in the order that the crate lists them, as its `files!` does. */
function files(folder) {
  const list = read("schema/src/source.rs").match(new RegExp(`= files!\\("${folder}":([^)]+)\\)`));
  if (!list) throw new Error(`crates/schema/src/source.rs no longer lists the ${folder}`);
  const names = [...list[1].matchAll(/"(\w+)"/g)];
  return names.map(([, name]) => `${read(`schema/sql/${folder}/${name}.sql`)}\n`).join("");
}

function write(name, constants) {
  const line = ([key, value]) => `export const ${key} = ${JSON.stringify(value)};\n`;
  writeFileSync(`dist/sql/${name}.js`, Object.entries(constants).map(line).join(""));
}

const version = readdirSync("../../crates/schema/versions").length;
const parts = { version, tables: files("tables"), functions: files("functions") };
const install = read("schema/sql/install.sql").replace(/{(\w+)}/g, (all, name) => parts[name] ?? all);
const upgrades = Array.from({ length: version - 1 }, (_, at) => read(`schema/versions/${at + 2}.sql`));
// The crate's query has no way to ask for committed messages too.
const enqueued = read("testing/src/enqueued.sql").replace("and case when", "$& $$1::text::boolean then true when");

rmSync("dist", { recursive: true, force: true });
mkdirSync("dist/sql", { recursive: true });
write("scripts", { INSTALL: install, UPGRADES: upgrades });
write("enqueued", { ENQUEUED: enqueued });
