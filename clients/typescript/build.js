// Starts a new `dist` with the SQL of the Rust crates, so that the package keeps no copy of its own.
// The SQL goes in modules and not in files, which a bundler would leave behind.

import { mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";

const read = (path) => readFileSync(`../../crates/${path}`, "utf8");

function write(name, constants) {
  const line = ([key, value]) => `export const ${key} = ${JSON.stringify(value)};\n`;
  writeFileSync(`dist/sql/${name}.js`, Object.entries(constants).map(line).join(""));
}

const version = readdirSync("../../crates/schema/versions").length;
const install = read("schema/install.outline").replace(/{include (\S+)}/g, (_, path) => read(`schema/${path}`));
const upgrades = Array.from({ length: version - 1 }, (_, at) => read(`schema/versions/${at + 2}.sql`));
// The crate's query has no way to ask for committed messages too.
const enqueued = read("testing/src/enqueued.sql").replace("enqueued()", "enqueued($$1::text::boolean)");

rmSync("dist", { recursive: true, force: true });
mkdirSync("dist/sql", { recursive: true });
write("scripts", { INSTALL: install, UPGRADES: upgrades });
write("enqueued", { ENQUEUED: enqueued });
