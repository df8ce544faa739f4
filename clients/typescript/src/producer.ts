import { type Arguments, call, interval, type Optional, type Scalar, type Time } from "./call.js";
import { checkOptions, toJson } from "./checks.js";
import type { Transaction } from "./drivers/index.js";
import { schemaOf, type SchemaOption } from "./schema.js";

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
  /** No attempt starts after this time. */
  expiresAt: Time;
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

export interface DebounceOptions
  extends Pick<Fields, "orderingKey" | "tenant" | "metadata" | "contentType" | "payloadVersion">, SchemaOption {
  /** Calls with the same key, topic and tenant form a burst. */
  key: string;
  /** The message is due this long after the burst's last call. */
  waitSeconds: number;
  /** It is due no later than this after the burst's first call. */
  maxWaitSeconds?: number | null | undefined;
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
  ["expires_at", "expires_ats", "timestamptz", (message) => message.expiresAt],
  ["metadata", "metadata", "jsonb", (message) => message.metadata && toJson("metadata", message.metadata)],
  ["id", "ids", "text", (message) => message.id],
  ["content_type", "content_types", "text", (message) => message.contentType],
  ["payload_version", "payload_versions", "bigint", (message) => message.payloadVersion],
  ["created_at", "created_ats", "timestamptz", (message) => message.createdAt],
];

const DEBOUNCE_FIELDS = ["orderingKey", "tenant", "metadata", "contentType", "payloadVersion"] as const;
const FIELD_NAMES = [...DEBOUNCE_FIELDS, "idempotencyKey", "idempotencyScope", "availableAt", "expiresAt", "createdAt", "id"] as const;
const MESSAGE_NAMES = ["topic", "payload", ...FIELD_NAMES] as const;

function encode(payload: unknown): Uint8Array | string | undefined {
  if (ArrayBuffer.isView(payload)) return new Uint8Array(payload.buffer, payload.byteOffset, payload.byteLength);
  return payload instanceof ArrayBuffer ? new Uint8Array(payload) : toJson("the payload", payload);
}

/** Calls a function that takes one message, or its twin for bytes, and returns the id. */
async function send(tx: Transaction, name: string, message: NewMessage & SchemaOption, args: Arguments): Promise<string> {
  const encoded = encode(message.payload);
  const isBytes = encoded instanceof Uint8Array;
  const all: Arguments = { ...args, topic: ["text", message.topic], payload: [isBytes ? "bytea" : "text", encoded] };
  for (const [one, , type, read] of FIELDS) {
    const value = read(message);
    if (value !== undefined && value !== null) all[one] = [type, value];
  }
  const [id] = await call(tx, message.schema, isBytes ? `${name}_bytes` : name, all);
  return id as string;
}

/** Enqueues a message in your transaction, and returns its id. Bytes are sent as they are, and the rest as JSON. */
export async function enqueue(
  tx: Transaction,
  topic: string,
  payload: unknown,
  options: Fields & EnqueueOptions = {},
): Promise<string> {
  checkOptions(options, [...FIELD_NAMES, "ifDuplicate", "schema"]);
  return send(tx, "enqueue", { ...options, topic, payload }, { if_duplicate: ["text", options.ifDuplicate] });
}

/** Enqueues one message for a burst of calls, with the last call's payload, and returns its id. */
export async function debounce(tx: Transaction, topic: string, payload: unknown, options: DebounceOptions): Promise<string> {
  checkOptions(options, ["key", "waitSeconds", "maxWaitSeconds", ...DEBOUNCE_FIELDS, "schema"]);
  const { key, waitSeconds, maxWaitSeconds } = options;
  const burst: Arguments = { key: ["text", key], wait: interval(waitSeconds), max_wait: interval(maxWaitSeconds) };
  return send(tx, "debounce", { ...options, topic, payload }, burst);
}

/** Enqueues all of the messages or none, in one statement. The results are in the same order. */
export async function enqueueMany(
  tx: Transaction,
  messages: readonly NewMessage[],
  options: EnqueueOptions = {},
): Promise<Enqueued[]> {
  checkOptions(options, ["ifDuplicate", "schema"]);
  for (const message of messages) checkOptions(message, MESSAGE_NAMES);
  const { schema, ifDuplicate } = options;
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
export async function cancel(tx: Transaction, id: string, options: SchemaOption = {}): Promise<ChangeAnswer> {
  const [answer] = await call(tx, schemaOf(options), "cancel", { id: ["text", id] });
  return answer as ChangeAnswer;
}

/** Changes when a waiting message is due. Check the answer, because it may have been sent. */
export async function reschedule(
  tx: Transaction,
  id: string,
  at: Time,
  options: SchemaOption = {},
): Promise<ChangeAnswer> {
  const [answer] = await call(tx, schemaOf(options), "reschedule", { id: ["text", id], at: ["timestamptz", at] });
  return answer as ChangeAnswer;
}
