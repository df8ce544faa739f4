import { call, rfc3339 } from "./call.js";
import { checkOptions } from "./checks.js";
import type { Transaction } from "./drivers/index.js";
import { type Message, parsePayload } from "./message.js";
import { parseSecret, signBody, signHeaders } from "./receive/signature.js";
import type { SchemaOption } from "./schema.js";
import { ClaimedJob, TEST_TOKEN } from "./worker/job.js";
import { Outcome, outcomeOf } from "./worker/outcomes.js";
import type { Worker } from "./worker/worker.js";

export interface EnqueuedOptions extends SchemaOption {
  /** Whether to add the messages of committed transactions. */
  committed?: boolean | undefined;
}

type Row = Omit<Message, "payload" | "queue" | "attempt" | "sequence" | "claim" | "json"> & { payload: string };

const ROW = `json_build_object(
  'id', id, 'topic', topic, 'payload', encode(payload, 'base64'), 'contentType', content_type,
  'payloadVersion', payload_version, 'metadata', metadata, 'orderingKey', ordering_key,
  'idempotencyKey', idempotency_key, 'tenant', tenant, 'expiresAt', ${rfc3339("expires_at")},
  'availableAt', ${rfc3339("available_at")}, 'createdAt', ${rfc3339("created_at")})::text`;

/**
 * The messages that this open transaction has enqueued or rescheduled, oldest first, less those that it cancelled.
 * It reads every stored message, and needs the role that owns the schema or one with `grant_tester`.
 */
export async function enqueued(tx: Transaction, options: EnqueuedOptions = {}): Promise<Message[]> {
  checkOptions(options, ["committed", "schema"]);
  const { schema, committed = false } = options;
  const rows = await call(tx, schema, "enqueued", { committed: ["boolean", committed] }, ROW);
  return rows.map((json, at) => {
    const row = JSON.parse(json) as Row;
    const payload = Buffer.from(row.payload, "base64");
    const delivery = { queue: "test", attempt: 1, sequence: BigInt(at + 1), claim: null };
    return { ...row, ...delivery, payload, json: () => parsePayload(payload) };
  });
}

/** A signed request that delivers this message in the envelope format, to test a whole receiver. */
export function signedRequest(message: Message, secret: string, url = "http://localhost/"): Request {
  const envelope = {
    payload: message.payload.toString("base64"),
    content_type: message.contentType,
    metadata: message.metadata,
    idempotency_key: message.idempotencyKey,
    available_at: message.availableAt,
    expires_at: message.expiresAt,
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
 * `complete` checks only that a transaction is open.
 */
export async function runHandler(worker: Worker, message: Message): Promise<Outcome> {
  const envelope = {
    ...message,
    payload_version: message.payloadVersion,
    ordering_key: message.orderingKey,
    idempotency_key: message.idempotencyKey,
    available_at: message.availableAt ?? message.createdAt,
    expires_at: message.expiresAt,
    created_at: message.createdAt,
    content_type: message.contentType,
  };
  const claim = { token: TEST_TOKEN, sequence: message.sequence, attempt: message.attempt, message: envelope };
  try {
    return outcomeOf(await worker.handler(new ClaimedJob(worker.queue, claim, Infinity)));
  } catch (error) {
    if (error instanceof Outcome) return error;
    throw error;
  }
}
