import { checkOptions } from "./checks.js";
import { inSchema, quoted, type SchemaOption } from "./schema.js";
import { INSTALL, UPGRADES } from "./sql/scripts.js";

/** The schema version that this package installs and needs. */
export const SCHEMA_VERSION = UPGRADES.length + 1;

export interface MigrationOptions extends SchemaOption {
  /** The version that is installed now. The default is 0, for none. */
  fromVersion?: number | undefined;
}

/** The SQL that installs or upgrades the schema, as `sendoff migrate --print` gives it. */
export function migrationSql(options: MigrationOptions = {}): string {
  checkOptions(options, ["fromVersion", "schema"]);
  const { fromVersion: from = 0, schema } = options;
  if (!Number.isInteger(from) || from < 0 || from > SCHEMA_VERSION) {
    throw new RangeError(`fromVersion must be a schema version from 0 to ${String(SCHEMA_VERSION)}`);
  }
  const script = from === 0 ? INSTALL.replaceAll("{schema}", quoted(schema)) : UPGRADES.slice(from - 1).join("");
  return inSchema(script, schema);
}
