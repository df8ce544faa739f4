import { Rejected } from "./errors.js";

/** One delivery of a message. */
export interface Message {
  /** The same on every delivery. */
  id: string;
  topic: string;
  /** The bytes that were enqueued. The CloudEvents format drops any white space around JSON. */
  payload: Buffer;
  contentType: string;
  payloadVersion: number;
  metadata: Record<string, string>;
  orderingKey: string | null;
  tenant: string | null;
  /** RFC 3339 text, because a Date would round the microseconds that the inbox needs. */
  createdAt: string;
  /** Of a request's formats, only the envelope carries this, `availableAt` and `expiresAt`. */
  idempotencyKey: string | null;
  availableAt: string | null;
  expiresAt: string | null;
  queue: string;
  /** It is 1 only if no earlier request can have arrived. */
  attempt: number;
  /** It rises in each key's delivery order. */
  sequence: bigint;
  /** The token of the claim, if the queue has `async_on`. */
  claim: string | null;
  /** Decodes the payload. If it is not JSON, the request is answered with 422. */
  json(): unknown;
}

export function parsePayload(payload: Buffer): unknown {
  try {
    return JSON.parse(payload.toString());
  } catch {
    // The parser's own error quotes the payload.
    throw new Rejected(422, "the payload is not JSON");
  }
}
