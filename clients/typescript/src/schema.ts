import { checkOptions } from "./checks.js";

export interface SchemaOption {
  /** The PostgreSQL schema that Sendoff is installed in. The default is `sendoff`. */
  schema?: string | undefined;
}

const DEFAULT = "sendoff";

/** The schema of a call that has no other option. */
export function schemaOf(options: SchemaOption): string | undefined {
  checkOptions(options, ["schema"]);
  return options.schema;
}

/** Checks a schema's name, which goes into SQL as text, and quotes it. */
export function quoted(schema = DEFAULT): string {
  if (!/^(?!pg_|public$|information_schema$)[a-z0-9_]{1,50}$/.test(schema)) {
    throw new TypeError(
      `${JSON.stringify(schema)} cannot name Sendoff's schema: it needs one of its own, ` +
        "named with 1 to 50 lower-case letters, digits and underscores",
    );
  }
  return `"${schema}"`;
}

/** Points SQL that is written for the default schema at this one. */
export function inSchema(sql: string, schema = DEFAULT): string {
  return schema === DEFAULT ? sql : sql.replaceAll("sendoff.", `${quoted(schema)}.`);
}
