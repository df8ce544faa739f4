import { checkOptions } from "../checks.js";
import { DELIVERED, duration, type Outcome } from "./outcomes.js";
import { type CallOptions, RELAY_OPTIONS, type RelayOptions, Relays } from "../relays.js";

/** The most claims in one call. */
export const MAX_CLAIMS = 10_000;
/** This leaves time for a relay to say that its database is not answering. */
export const ANSWER_TIMEOUT_MS = 15_000;

/** An outcome as the API takes it. */
export function toEntry(token: string, { kind: outcome, reason, after, reply }: Outcome) {
  // The usual entry is quicker to serialize without its empty fields.
  if ((reason ?? after ?? reply) === undefined) return { token, outcome };
  return { token, outcome, reason, after, reply: reply && (JSON.parse(reply) as unknown) };
}
export type Entry = ReturnType<typeof toEntry>;

/** Returns the tokens whose claims are still held. */
export async function extend(relays: Relays, body: { tokens: string[]; for?: string }, options: CallOptions) {
  return (await relays.post<{ held: string[] }>("claims/extend", body, "held", options)).held;
}

/** Returns the tokens whose outcomes are recorded. */
export async function settle(relays: Relays, claims: Entry[], options: CallOptions) {
  return (await relays.post<{ recorded: string[] }>("claims/settle", { claims }, "recorded", options)).recorded;
}

/** Extends and settles the claims that a receiver has accepted from a queue with `async_on`. */
export class Claims {
  readonly #relays: Relays;

  constructor(options: RelayOptions = {}) {
    checkOptions(options, RELAY_OPTIONS);
    this.#relays = new Relays(options);
  }

  /** Keeps a claim for so long from now, or for the queue's timeout. Returns whether it is still held. */
  async extend(claim: string, seconds?: number): Promise<boolean> {
    const body = { tokens: [claim], ...(seconds !== undefined && { for: duration(seconds) }) };
    return (await extend(this.#relays, body, { timeoutMs: ANSWER_TIMEOUT_MS })).length > 0;
  }

  /** Ends a claim, and returns whether this call recorded the outcome. It is safe to repeat after a `RelayError`. */
  async settle(claim: string, outcome: Outcome = DELIVERED): Promise<boolean> {
    return (await settle(this.#relays, [toEntry(claim, outcome)], { timeoutMs: ANSWER_TIMEOUT_MS })).length > 0;
  }
}
