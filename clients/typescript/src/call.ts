import { kindOf } from "./checks.js";
import type { Param } from "./drivers/driver.js";
import { select, type Transaction } from "./drivers/index.js";
import { quoted } from "./schema.js";

/** A time. Text is RFC 3339, and keeps the microseconds that a Date cannot. */
export type Time = Date | string;

export type Optional<T> = { [Key in keyof T]?: T[Key] | null | undefined };

export type Scalar = Time | boolean | number | bigint | Uint8Array | null | undefined;

/** A function's arguments by name, each with its SQL type. */
export type Arguments = Record<string, [type: string, value: Scalar | Scalar[]]>;

export const interval = (seconds: number | null | undefined): Arguments[string] => [
  "interval",
  seconds?.toFixed(6).concat(" seconds"),
];

/** SQL that writes a time as RFC 3339 text. */
export const rfc3339 = (column: string) => `to_char(${column} at time zone 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"')`;

/** Writes a value as PostgreSQL reads it. */
function asText(value: Scalar | Scalar[]): Param {
  if (value === undefined || value === null) return null;
  if (value instanceof Date) return value.toISOString();
  if (value instanceof Uint8Array) return `\\x${Buffer.from(value).toString("hex")}`;
  if (!Array.isArray(value)) {
    const text = String(value);
    if (typeof value !== "string" && text.startsWith("[object ")) throw new TypeError(`expected text or a number; got ${kindOf(value)}`);
    return text;
  }
  const elements = value.map(asText).map((text) => (text === null ? "null" : `"${text.replace(/["\\]/g, "\\$&")}"`));
  return `{${elements.join(",")}}`;
}

/** Calls one of Sendoff's functions, and returns `column` for each row. The row is named `result`. */
export function call(
  tx: Transaction,
  schema: string | undefined,
  name: string,
  args: Arguments,
  column = "result",
): Promise<string[]> {
  const entries = Object.entries(args);
  const list = entries.map(([key, [type]], at) => `${key} => $${String(at + 1)}::text::${type}`);
  const params = entries.map(([, [, value]]) => asText(value));
  return select(tx, `select ${column} from ${quoted(schema)}.${name}(${list.join(", ")}) result`, params);
}
