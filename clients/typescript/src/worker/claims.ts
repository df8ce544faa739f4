import { call } from "../call.js";
import type { Transaction } from "../drivers/index.js";
import type { SchemaOption } from "../schema.js";
import { duration, type Settlement } from "./outcomes.js";
import { type CallOptions, type RelayOptions, Relays } from "./relays.js";

/** The most claims in one call. */
export const MAX_CLAIMS = 10_000;
/** This leaves time for a relay to say that its database is not answering. */
export const ANSWER_TIMEOUT_MS = 15_000;
const MAX_REASON_LENGTH = 1000;

/** A settlement as the API takes it. */
export interface Entry {
  token: string;
  outcome: Settlement["outcome"];
  reason?: string | undefined;
  after?: string | undefined;
}

export function toEntry(token: string, { outcome, reason, afterSeconds }: Settlement): Entry {
  if (reason === undefined && afterSeconds === undefined) return { token, outcome };
  return {
    token,
    outcome,
    // Half a surrogate pair is not text, so the relay would refuse the whole call.
    reason: reason?.slice(0, MAX_REASON_LENGTH).replace(/[\p{Cc}\p{Cs}]/gu, " "),
    after: afterSeconds === undefined ? afterSeconds : duration(afterSeconds),
  };
}

/** Returns the tokens whose claims are still held. */
export async function extend(relays: Relays, body: { tokens: string[]; for?: string }, options: CallOptions) {
  return (await relays.post<{ held: string[] }>("claims/extend", body, "held", options)).held;
}

/** Returns the tokens whose outcomes are recorded. */
export async function settle(relays: Relays, claims: Entry[], options: CallOptions) {
  return (await relays.post<{ recorded: string[] }>("claims/settle", { claims }, "recorded", options)).recorded;
}

/** Settles a claim as delivered if your transaction commits. It throws `ClaimLost` if the claim is not held. */
export async function complete(tx: Transaction, claim: string, { schema }: SchemaOption = {}): Promise<void> {
  await call(tx, schema, "complete", { token: ["text", claim] }, "''");
}

/** Extends and settles the claims that a receiver has accepted from a queue with `async_on`. */
export class Claims {
  readonly #relays: Relays;

  constructor(options: RelayOptions = {}) {
    this.#relays = new Relays(options);
  }

  /** Keeps a claim for so long from now, or for the queue's timeout. Returns whether it is still held. */
  async extend(claim: string, seconds?: number): Promise<boolean> {
    const body = { tokens: [claim], ...(seconds !== undefined && { for: duration(seconds) }) };
    return (await extend(this.#relays, body, { timeoutMs: ANSWER_TIMEOUT_MS })).length > 0;
  }

  /** Ends a claim, and returns whether the outcome is recorded. It is safe to repeat after a `RelayError`. */
  async settle(claim: string, settlement: Settlement = { outcome: "delivered" }): Promise<boolean> {
    return (await settle(this.#relays, [toEntry(claim, settlement)], { timeoutMs: ANSWER_TIMEOUT_MS })).length > 0;
  }
}
