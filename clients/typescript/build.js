// Starts a new `dist` with the SQL of the Rust crates, so that the package keeps no copy of its own.
// The SQL goes in a module and not in files, which a bundler would leave behind.

import { mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";

const read = (path) => readFileSync(`../../crates/${path}`, "utf8");

const version = readdirSync("../../crates/schema/versions").length;
const install = read("schema/install.outline").replace(/{include (\S+)}/g, (_, path) => read(`schema/${path}`));
const upgrades = Array.from({ length: version - 1 }, (_, at) => read(`schema/versions/${at + 2}.sql`));
const line = ([name, value]) => `export const ${name} = ${JSON.stringify(value)};\n`;

rmSync("dist", { recursive: true, force: true });
mkdirSync("dist/sql", { recursive: true });
writeFileSync("dist/sql/scripts.js", Object.entries({ INSTALL: install, UPGRADES: upgrades }).map(line).join(""));
