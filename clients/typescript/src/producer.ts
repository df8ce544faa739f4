import { type Arguments, call, type Scalar, type Time } from "./call.js";
import type { Transaction } from "./drivers/index.js";
import type { SchemaOption } from "./schema.js";

type Optional<T> = { [Key in keyof T]?: T[Key] | null | undefined };

/** A message's optional fields. The SQL functions check them, and give the defaults. */
export type Fields = Optional<{
  /** Messages that share this key are sent one at a time, in order. */
  orderingKey: string;
  /** A second message with this key is not enqueued. */
  idempotencyKey: string;
  /** Where the idempotency key applies. The default is the topic. */
  idempotencyScope: string;
  /** Whose message it is. Each tenant has its own keys, and its fair share of a queue. */
  tenant: string;
  /** The message is not sent before this time. */
  availableAt: Time;
  metadata: Record<string, string>;
  id: string;
  contentType: string;
  payloadVersion: number;
  createdAt: Time;
}>;

export interface NewMessage extends Fields {
  topic: string;
  /** Bytes are sent as they are, and any other value as JSON. */
  payload: unknown;
}

export interface EnqueueOptions extends SchemaOption {
  /** What a repeated idempotency key does. By default it is an error only with another payload. */
  ifDuplicate?: "ignore" | "error" | undefined;
}

export interface Enqueued {
  id: string;
  /** The idempotency key was used before, and `id` is the first message's. */
  duplicate: boolean;
}

/** `requested` means that the change applies to later attempts, but the message may have arrived. */
export type ChangeAnswer = "cancelled" | "rescheduled" | "requested" | "too_late" | "not_found";

/** Each field's parameter in `enqueue` and in `enqueue_many`, its type and its value. */
const FIELDS: [one: string, many: string, type: string, read: (message: NewMessage) => Scalar][] = [
  ["topic", "topics", "text", (message) => message.topic],
  ["ordering_key", "ordering_keys", "text", (message) => message.orderingKey],
  ["idempotency_key", "idempotency_keys", "text", (message) => message.idempotencyKey],
  ["idempotency_scope", "idempotency_scopes", "text", (message) => message.idempotencyScope],
  ["tenant", "tenants", "text", (message) => message.tenant],
  ["available_at", "available_ats", "timestamptz", (message) => message.availableAt],
  ["metadata", "metadata", "jsonb", (message) => message.metadata && JSON.stringify(message.metadata)],
  ["id", "ids", "text", (message) => message.id],
  ["content_type", "content_types", "text", (message) => message.contentType],
  ["payload_version", "payload_versions", "bigint", (message) => message.payloadVersion],
  ["created_at", "created_ats", "timestamptz", (message) => message.createdAt],
];

function encode(payload: unknown): Uint8Array | string | undefined {
  if (ArrayBuffer.isView(payload)) return new Uint8Array(payload.buffer, payload.byteOffset, payload.byteLength);
  return payload instanceof ArrayBuffer ? new Uint8Array(payload) : JSON.stringify(payload);
}

/** Enqueues a message in your transaction, and returns its id. Bytes are sent as they are, and the rest as JSON. */
export async function enqueue(
  tx: Transaction,
  topic: string,
  payload: unknown,
  options: Fields & EnqueueOptions = {},
): Promise<string> {
  const encoded = encode(payload);
  const [name, type] = encoded instanceof Uint8Array ? ["enqueue_bytes", "bytea"] : ["enqueue", "text"];
  const args: Arguments = { payload: [type, encoded], if_duplicate: ["text", options.ifDuplicate] };
  const message = { ...options, topic, payload };
  for (const [one, , type, read] of FIELDS) args[one] = [type, read(message)];
  const [id] = await call(tx, options.schema, name, args);
  return id as string;
}

/** Enqueues all of the messages or none, in one statement. The results are in the same order. */
export async function enqueueMany(
  tx: Transaction,
  messages: readonly NewMessage[],
  { schema, ifDuplicate }: EnqueueOptions = {},
): Promise<Enqueued[]> {
  const payloads = messages.map((message) => encode(message.payload));
  const args: Arguments = { topics: ["text[]", []], payloads: ["text[]", payloads], if_duplicate: ["text", ifDuplicate] };
  for (const [, many, type, read] of FIELDS) {
    const values = messages.map(read);
    // SQL skips the work for a field that it is not given.
    if (values.some((value) => value !== undefined)) args[many] = [`${type}[]`, values];
  }
  if (payloads.some((payload) => payload instanceof Uint8Array)) {
    // An array has one type, so the JSON goes as bytes too and must name its content type.
    const isJson = (at: number) => typeof payloads[at] === "string";
    args.payloads = ["bytea[]", payloads.map((one) => (typeof one === "string" ? Buffer.from(one) : one))];
    args.content_types = ["text[]", messages.map((one, at) => one.contentType ?? (isJson(at) ? "application/json" : null))];
  }
  const rows = await call(tx, schema, "enqueue_many", args, "to_json(result)::text");
  return rows.map((row) => JSON.parse(row) as Enqueued);
}

/** Withdraws a message that is still waiting. Check the answer, because it may have been sent. */
export async function cancel(tx: Transaction, id: string, { schema }: SchemaOption = {}): Promise<ChangeAnswer> {
  const [answer] = await call(tx, schema, "cancel", { id: ["text", id] });
  return answer as ChangeAnswer;
}

/** Changes when a waiting message is due. Check the answer, because it may have been sent. */
export async function reschedule(
  tx: Transaction,
  id: string,
  at: Time,
  { schema }: SchemaOption = {},
): Promise<ChangeAnswer> {
  const [answer] = await call(tx, schema, "reschedule", { id: ["text", id], at: ["timestamptz", at] });
  return answer as ChangeAnswer;
}
