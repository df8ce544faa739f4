import { type Arguments, call, interval, type Optional, rfc3339 } from "./call.js";
import { checkOptions, toJson } from "./checks.js";
import type { Transaction } from "./drivers/index.js";
import type { Fields } from "./producer.js";
import { schemaOf, type SchemaOption } from "./schema.js";

/** A schedule's optional settings. The SQL function checks them, and gives the defaults. */
export type ScheduleFields = Pick<Fields, "orderingKey" | "tenant" | "metadata"> &
  Optional<{
    /** The zone whose clocks the expression follows, like `Europe/Berlin`. The default is UTC. */
    timezone: string;
    /** Which of the ticks that no relay was there for get a message. The default is `latest`. */
    missed: "latest" | "all" | "none";
    /** No attempt starts later than this after the tick. */
    expireAfterSeconds: number;
  }>;

/** Creates a schedule or replaces all its settings, and returns its next tick. The payload is sent as JSON. */
export async function putSchedule(
  tx: Transaction,
  name: string,
  cron: string,
  topic: string,
  payload: unknown = {},
  options: ScheduleFields & SchemaOption = {},
): Promise<string> {
  checkOptions(options, ["timezone", "missed", "tenant", "metadata", "orderingKey", "expireAfterSeconds", "schema"]);
  const args: Arguments = {
    name: ["text", name],
    cron: ["text", cron],
    topic: ["text", topic],
    payload: ["text", toJson("the payload", payload)],
    timezone: ["text", options.timezone],
    missed: ["text", options.missed],
    tenant: ["text", options.tenant],
    metadata: ["jsonb", options.metadata && toJson("metadata", options.metadata)],
    ordering_key: ["text", options.orderingKey],
    expire_after: interval(options.expireAfterSeconds),
  };
  const [tick] = await call(tx, options.schema, "put_schedule", args, rfc3339("result"));
  return tick as string;
}

/** Deletes a schedule, and says whether there was one. Its messages stay. */
export async function deleteSchedule(tx: Transaction, name: string, options: SchemaOption = {}): Promise<boolean> {
  const [answer] = await call(tx, schemaOf(options), "delete_schedule", { name: ["text", name] }, "result::text");
  return answer === "true";
}
