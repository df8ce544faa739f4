import { select, type Transaction } from "./drivers/index.js";
import { type Message, parsePayload } from "./message.js";
import { parseSecret, signBody, signHeaders } from "./receive/signature.js";
import { inSchema, type SchemaOption } from "./schema.js";
import { ENQUEUED } from "./sql/enqueued.js";
import { type Handlers, type JobHandler, route } from "./worker/handlers.js";
import { type Job, parseJobPayload } from "./worker/job.js";
import { Outcome, type Settlement } from "./worker/outcomes.js";

export interface EnqueuedOptions extends SchemaOption {
  /** Whether to add the messages of committed transactions. */
  committed?: boolean | undefined;
}

interface Row {
  id: string;
  topic: string;
  payload: string;
  payload_version: number;
  metadata: Message["metadata"];
  ordering_key: string | null;
  idempotency_key: string | null;
  tenant: string | null;
  content_type: string | null;
  available_at: number;
  created_at: number;
}

/**
 * The messages that this open transaction has enqueued or rescheduled, oldest first, less those that it cancelled.
 * It reads every stored message, and needs the role that owns the schema.
 */
export async function enqueued(
  tx: Transaction,
  { schema, committed = false }: EnqueuedOptions = {},
): Promise<Message[]> {
  const rows = await select(tx, inSchema(ENQUEUED, schema), [String(committed)]);
  return rows.map((json, at) => {
    const row = JSON.parse(json) as Row;
    const payload = Buffer.from(row.payload, "base64");
    return {
      id: row.id,
      topic: row.topic,
      payload,
      contentType: row.content_type ?? "application/json",
      payloadVersion: row.payload_version,
      metadata: row.metadata,
      orderingKey: row.ordering_key,
      idempotencyKey: row.idempotency_key,
      tenant: row.tenant,
      availableAt: fromMicros(row.available_at),
      createdAt: fromMicros(row.created_at),
      queue: "test",
      attempt: 1,
      sequence: BigInt(at + 1),
      claim: null,
      json: () => parsePayload(payload),
    };
  });
}

function fromMicros(micros: number): string {
  const millis = Math.floor(micros / 1000);
  return new Date(millis).toISOString().replace("Z", `${String(micros - millis * 1000).padStart(3, "0")}Z`);
}

/** A signed request that delivers this message in the envelope format, to test a whole receiver. */
export function signedRequest(message: Message, secret: string, url = "http://localhost/"): Request {
  const envelope = {
    payload: message.payload.toString("base64"),
    content_type: message.contentType,
    metadata: message.metadata,
    idempotency_key: message.idempotencyKey,
    available_at: message.availableAt,
  };
  const body = Buffer.from(JSON.stringify(envelope));
  const fields = {
    "webhook-id": message.id,
    "webhook-timestamp": Math.floor(Date.now() / 1000),
    "sendoff-format": "envelope",
    "sendoff-queue": message.queue,
    "sendoff-topic": message.topic,
    "sendoff-ordering-key": message.orderingKey,
    "sendoff-tenant": message.tenant,
    "sendoff-claim": message.claim,
    "sendoff-sequence": message.sequence,
    "sendoff-created-at": message.createdAt,
    "sendoff-attempt": message.attempt,
    "sendoff-payload-version": message.payloadVersion,
  };
  const headers = new Map([["content-type", "application/json"]]);
  for (const [name, value] of Object.entries(fields)) {
    if (value !== null) headers.set(name, encodeURI(String(value)));
  }
  const key = parseSecret(secret);
  headers.set("webhook-signature", signBody(key, headers, body));
  headers.set("sendoff-signature", signHeaders(key, headers));
  return new Request(url, { method: "POST", headers: [...headers], body });
}

/**
 * Runs a worker's handler on a message, with no relay, and returns its outcome. Any other error is thrown on.
 * `job.complete` only checks that it is given an open transaction.
 */
export async function runHandler(
  handlers: Handlers | JobHandler,
  message: Message,
  { signal = new AbortController().signal }: { signal?: AbortSignal | undefined } = {},
): Promise<Settlement> {
  const job: Job = {
    ...message,
    claim: "test",
    signal,
    json: () => parseJobPayload(message.payload),
    complete: async (tx) => {
      await select(tx, "select ''");
    },
  };
  try {
    await (typeof handlers === "function" ? handlers : route(handlers))(job);
    return { outcome: "delivered" };
  } catch (error) {
    if (error instanceof Outcome) return error.settlement;
    throw error;
  }
}
