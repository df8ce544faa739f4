import { Rejected } from "../errors.js";
import { type Message, parsePayload } from "../message.js";
import type { HeaderMap } from "./signature.js";

type Content = Pick<Message, "payload" | "contentType" | "metadata"> & Partial<Message>;

const METADATA_PREFIX = "sendoff-meta-";
const TRACE_KEYS = ["traceparent", "tracestate"];
const ONLY_IN_ENVELOPES = { idempotencyKey: null, availableAt: null, expiresAt: null };
const DATA_FIELD = ',"data":';

/** Reads the message in a request that has been verified. */
export function decode(headers: HeaderMap, body: Buffer): Message {
  const required = <T>(name: string, parse: (text: string) => T): T => {
    try {
      return parse(decodeURIComponent(present(headers.get(name))));
    } catch {
      throw new Rejected(400, `the header ${name} is missing or unreadable, so this is not a delivery`);
    }
  };
  const optional = <T>(name: string, parse: (text: string) => T) => (headers.has(name) ? required(name, parse) : null);
  const integer = (text: string) => Number(BigInt(text));
  const fields = {
    id: required("webhook-id", String),
    queue: required("sendoff-queue", String),
    topic: required("sendoff-topic", String),
    orderingKey: optional("sendoff-ordering-key", String),
    tenant: optional("sendoff-tenant", String),
    claim: optional("sendoff-claim", String),
    sequence: required("sendoff-sequence", BigInt),
    createdAt: required("sendoff-created-at", String),
    attempt: required("sendoff-attempt", integer),
    payloadVersion: optional("sendoff-payload-version", integer) ?? 1,
  };
  try {
    const content = readContent(headers, body);
    return { ...ONLY_IN_ENVELOPES, ...fields, ...content, json: () => parsePayload(content.payload) };
  } catch {
    throw new Rejected(400, "the message is not in a format that this receiver knows; check the queue's format");
  }
}

function present(text: unknown): string {
  if (typeof text !== "string") throw new TypeError("expected text");
  return text;
}

const fromBase64 = (text: unknown) => Buffer.from(present(text), "base64");

function readContent(headers: HeaderMap, body: Buffer): Content {
  const format = headers.get("sendoff-format");
  if (format === undefined) {
    return { payload: body, contentType: headers.get("content-type") ?? "", metadata: readMetadata(headers) };
  }
  const fields = JSON.parse(body.toString()) as Record<string, unknown>;
  if (format === "envelope") {
    return {
      payload: fromBase64(fields.payload),
      contentType: present(fields.content_type),
      metadata: (fields.metadata ?? {}) as Record<string, string>,
      idempotencyKey: (fields.idempotency_key ?? null) as string | null,
      availableAt: (fields.available_at ?? null) as string | null,
      expiresAt: (fields.expires_at ?? null) as string | null,
    };
  }
  if (format !== "cloudevents") throw new TypeError("unknown format");
  // Parsing would round large numbers, so the JSON is cut from the body. A relay writes `data` last.
  const start = body.indexOf(DATA_FIELD);
  const payload = start < 0 ? fromBase64(fields.data_base64) : body.subarray(start + DATA_FIELD.length, -1);
  return { payload, contentType: present(fields.datacontenttype), metadata: readMetadata(headers) };
}

function readMetadata(headers: HeaderMap): Record<string, string> {
  const packed = headers.get("sendoff-metadata")?.split(",");
  const entries =
    packed?.map((entry) => entry.split(":").map((part) => fromBase64(part).toString())) ??
    [...headers]
      .filter(([name]) => name.startsWith(METADATA_PREFIX))
      .map(([name, value]) => [name.slice(METADATA_PREFIX.length), value].map(decodeURIComponent));
  const trace = [...headers].filter(([name]) => TRACE_KEYS.includes(name));
  return Object.fromEntries([...entries, ...trace]) as Record<string, string>;
}
