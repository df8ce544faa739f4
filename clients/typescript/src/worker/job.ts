import { type Arguments, call } from "../call.js";
import { checkOptions, toJson } from "../checks.js";
import { select, type Transaction } from "../drivers/index.js";
import { ClaimLost } from "../errors.js";
import type { Message } from "../message.js";
import type { SchemaOption } from "../schema.js";
import { Dead } from "./outcomes.js";

/** A message that a worker has claimed. */
export interface Job extends Readonly<Omit<Message, "claim">> {
  /** The token of the claim. */
  readonly token: string;
  /** Is aborted when the claim is lost, or a stopping worker's grace runs out. Another attempt may then start. */
  readonly signal: AbortSignal;
  /** Decodes the payload. If it is not JSON, this throws `Dead`. */
  json(): unknown;
}

/** A claim as a relay gives it. */
export interface Claim {
  token: string;
  sequence: number | bigint;
  attempt: number;
  /** The seconds until the message expires, if it does. */
  expires_in?: number;
  message: Envelope;
}

/** A message's canonical JSON. */
interface Envelope {
  id: string;
  topic: string;
  /** A relay sends base64. */
  payload: string | Buffer;
  payload_version: number;
  metadata?: Record<string, string>;
  ordering_key?: string | null;
  idempotency_key?: string | null;
  tenant?: string | null;
  available_at: string;
  expires_at?: string | null;
  created_at: string;
  content_type: string;
}

/** The token of a job that a test has made, which has no claim to complete. */
export const TEST_TOKEN = "(test)";

const NOT_ASCII = /[\x80-\xff]/;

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
  readonly expiresAt: string | null;
  readonly createdAt: string;
  readonly token: string;
  /** `completing` means that the outcome is up to the handler's transaction. */
  state: "held" | "completing" | "settling" | "lost" = "held";
  /** The claim is known to last until this `performance.now()`. */
  expires: number;
  /** The message expires at this `performance.now()`. */
  readonly #startBy: number;
  readonly #sequence: number | bigint;
  #payload: string | Buffer;
  #controller: AbortController | undefined;

  constructor(queue: string, { token, sequence, attempt, expires_in: expiresIn, message: envelope }: Claim, expires: number) {
    this.id = envelope.id;
    this.topic = envelope.topic;
    this.queue = queue;
    this.attempt = attempt;
    this.contentType = envelope.content_type;
    this.payloadVersion = envelope.payload_version;
    this.metadata = envelope.metadata ?? {};
    this.orderingKey = envelope.ordering_key ?? null;
    this.idempotencyKey = envelope.idempotency_key ?? null;
    this.tenant = envelope.tenant ?? null;
    this.availableAt = envelope.available_at;
    this.expiresAt = envelope.expires_at ?? null;
    this.createdAt = envelope.created_at;
    this.token = token;
    this.expires = expires;
    this.#startBy = expiresIn === undefined ? Infinity : performance.now() + expiresIn * 1000;
    this.#sequence = sequence;
    this.#payload = envelope.payload;
  }

  get payload(): Buffer {
    if (typeof this.#payload === "string") this.#payload = Buffer.from(this.#payload, "base64");
    return this.#payload;
  }

  get sequence(): bigint {
    return BigInt(this.#sequence);
  }

  get signal(): AbortSignal {
    return (this.#controller ??= new AbortController()).signal;
  }

  get isAborted(): boolean {
    return this.#controller?.signal.aborted ?? false;
  }

  json(): unknown {
    try {
      return JSON.parse(this.#text());
    } catch {
      // The parser's own error quotes the payload.
      throw new Dead("the payload is not JSON");
    }
  }

  /** Most payloads are ASCII, and so need no Buffer. */
  #text(): string {
    const latin1 = typeof this.#payload === "string" ? atob(this.#payload) : undefined;
    return latin1 === undefined || NOT_ASCII.test(latin1) ? this.payload.toString() : latin1;
  }

  mayStart(): boolean {
    // If the claim may have run out, another worker may be further on in the job's key.
    return this.state !== "lost" && performance.now() < Math.min(this.expires, this.#startBy);
  }

  lose(reason: ClaimLost): void {
    this.state = "lost";
    this.abort(reason);
  }

  abort(reason: Error): void {
    (this.#controller ??= new AbortController()).abort(reason);
  }
}

export interface CompleteOptions extends SchemaOption {
  /** Up to 1 MiB of JSON, which is kept with the attempt. */
  reply?: unknown;
}

/**
 * Makes a job, or the message of a claim's token, delivered if and only if `tx` commits.
 * It throws `ClaimLost` if the claim is not held.
 */
export async function complete(tx: Transaction, claim: Job | string, options: CompleteOptions = {}): Promise<void> {
  checkOptions(options, ["reply", "schema"]);
  const { schema, reply } = options;
  const token = typeof claim === "string" ? claim : claim.token;
  const job = claim instanceof ClaimedJob ? claim : undefined;
  const args: Arguments = { token: ["text", token], reply: ["jsonb", toJson("the reply", reply)] };
  if (job?.state === "held") job.state = "completing";
  try {
    await (token === TEST_TOKEN ? select(tx, "select ''") : call(tx, schema, "complete", args, "''"));
  } catch (error) {
    if (error instanceof ClaimLost) job?.lose(error);
    throw error;
  }
}
