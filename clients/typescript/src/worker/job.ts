import type { Transaction } from "../drivers/index.js";
import { ClaimLost } from "../errors.js";
import type { Message } from "../message.js";
import { complete } from "./claims.js";
import { Dead } from "./outcomes.js";

/** A message that a worker has claimed. */
export interface Job extends Readonly<Omit<Message, "sequence" | "claim">> {
  /** The token of the claim. */
  readonly claim: string;
  /** Is aborted when the claim is lost, or a stopping worker's grace runs out. Another attempt may then start. */
  readonly signal: AbortSignal;
  /** Decodes the payload. If it is not JSON, this throws `Dead`. */
  json(): unknown;
  /** Makes the message delivered if, and only if, `tx` commits. It throws `ClaimLost` if the claim is not held. */
  complete(tx: Transaction): Promise<void>;
}

/** A message's canonical JSON. */
export interface Envelope {
  id: string;
  topic: string;
  payload: string;
  payload_version: number;
  metadata?: Record<string, string>;
  ordering_key?: string;
  idempotency_key?: string;
  tenant?: string;
  attempts: number;
  available_at: string;
  created_at: string;
  content_type: string;
}

export function parseJobPayload(payload: Buffer): unknown {
  try {
    return JSON.parse(payload.toString());
  } catch {
    // The parser's own error quotes the payload.
    throw new Dead("the payload is not JSON");
  }
}

/** It makes the payload and the signal only when they are used, as each costs more than the rest of a job. */
export class ClaimedJob implements Job {
  readonly id: string;
  readonly topic: string;
  readonly queue: string;
  readonly attempt: number;
  readonly contentType: string;
  readonly payloadVersion: number;
  readonly metadata: Record<string, string>;
  readonly orderingKey: string | null;
  readonly idempotencyKey: string | null;
  readonly tenant: string | null;
  readonly availableAt: string;
  readonly createdAt: string;
  readonly claim: string;
  /** `completing` means that the outcome is up to the handler's transaction. */
  state: "held" | "completing" | "settling" | "lost" = "held";
  readonly #schema: string | undefined;
  #payload: string | Buffer;
  #controller: AbortController | undefined;

  constructor(claim: string, envelope: Envelope, queue: string, schema: string | undefined) {
    this.id = envelope.id;
    this.topic = envelope.topic;
    this.queue = queue;
    this.attempt = envelope.attempts + 1;
    this.contentType = envelope.content_type;
    this.payloadVersion = envelope.payload_version;
    this.metadata = envelope.metadata ?? {};
    this.orderingKey = envelope.ordering_key ?? null;
    this.idempotencyKey = envelope.idempotency_key ?? null;
    this.tenant = envelope.tenant ?? null;
    this.availableAt = envelope.available_at;
    this.createdAt = envelope.created_at;
    this.claim = claim;
    this.#schema = schema;
    this.#payload = envelope.payload;
  }

  get payload(): Buffer {
    if (typeof this.#payload === "string") this.#payload = Buffer.from(this.#payload, "base64");
    return this.#payload;
  }

  get signal(): AbortSignal {
    return (this.#controller ??= new AbortController()).signal;
  }

  json(): unknown {
    return parseJobPayload(this.payload);
  }

  async complete(tx: Transaction): Promise<void> {
    if (this.state === "held") this.state = "completing";
    try {
      await complete(tx, this.claim, { schema: this.#schema });
    } catch (error) {
      if (error instanceof ClaimLost) this.lose(error);
      throw error;
    }
  }

  lose(reason: ClaimLost): void {
    this.state = "lost";
    this.abort(reason);
  }

  abort(reason: Error): void {
    (this.#controller ??= new AbortController()).abort(reason);
  }
}
