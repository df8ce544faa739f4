import { type Arguments, call, type Optional } from "./call.js";
import { checkOptions } from "./checks.js";
import type { Transaction } from "./drivers/index.js";
import { schemaOf, type SchemaOption } from "./schema.js";

export type CaptureOptions = Optional<{
  /** The default is all four. */
  operations: ("insert" | "update" | "delete" | "truncate")[];
  /** The default is all, also those that are added later. */
  columns: string[];
  /** The column whose value is the message's tenant. */
  tenantColumn: string;
  /** Whether to begin by sending each row as inserted. */
  sendExisting: boolean;
}>;

/**
 * Has each change to a table enqueue a message, and returns the number of existing rows that it sent.
 * `table` is written as in SQL, like `shop."Order"`. `schema` is Sendoff's, and not the table's.
 */
export async function capture(
  tx: Transaction,
  table: string,
  topic: string,
  options: CaptureOptions & SchemaOption = {},
): Promise<number> {
  checkOptions(options, ["operations", "columns", "tenantColumn", "sendExisting", "schema"]);
  const { schema, operations, columns, tenantColumn, sendExisting } = options;
  const args: Arguments = {
    relation: ["regclass", table],
    topic: ["text", topic],
    columns: ["text[]", columns],
    tenant_column: ["text", tenantColumn],
    send_existing: ["boolean", sendExisting ?? false],
    ...(operations && { operations: ["text[]", operations] }),
  };
  const [sent] = await call(tx, schema, "capture", args, "result::text");
  return Number(sent);
}

/** Stops capturing a table, and says whether it was captured. */
export async function uncapture(tx: Transaction, table: string, options: SchemaOption = {}): Promise<boolean> {
  const [answer] = await call(tx, schemaOf(options), "uncapture", { relation: ["regclass", table] }, "result::text");
  return answer === "true";
}
