// Installs Sendoff's schema, with no Sendoff binary.

import { migrationSql } from "sendoff/migrations";

import { sql } from "./database.js";

await sql.begin((tx) => tx.unsafe(migrationSql()));
await sql.end();
