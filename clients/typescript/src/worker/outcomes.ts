import { SendoffError } from "../errors.js";

/** How an attempt ended. */
export interface Settlement {
  outcome: "delivered" | "retry" | "snooze" | "discard" | "dead" | "release" | "unknown";
  /** Operators see its first 1,000 characters. */
  reason?: string | undefined;
  /** When to try again. A snooze needs it, and a retry may have it in place of the queue's backoff. */
  afterSeconds?: number | undefined;
}

const MAX_SECONDS = 100 * 365 * 86_400;

/** Checks a number of seconds, and writes it as the API reads it. */
export function duration(seconds: number): string {
  if (!(seconds >= 0 && seconds <= MAX_SECONDS)) throw new RangeError("a wait must be from 0 seconds to 100 years");
  return `${String(Math.ceil(seconds * 1000))}ms`;
}

/** A handler throws one of these to choose its outcome. Throwing also rolls back a transaction that it has open. */
export abstract class Outcome extends SendoffError {
  readonly settlement: Settlement;

  constructor(settlement: Settlement) {
    // A bad wait must fail in its own handler, and not in a call that settles other jobs too.
    if (settlement.outcome === "snooze" || settlement.afterSeconds !== undefined) duration(settlement.afterSeconds ?? NaN);
    super(settlement.reason);
    // JavaScript may give any value as the reason, and `message` has it as text.
    this.settlement = settlement.reason === undefined ? settlement : { ...settlement, reason: this.message };
  }
}

/** The attempt failed, and took no effect. The message is tried again, until the queue's retries run out. */
export class Retry extends Outcome {
  constructor(reason: string, { afterSeconds }: { afterSeconds?: number | undefined } = {}) {
    super({ outcome: "retry", reason, ...(afterSeconds !== undefined && { afterSeconds }) });
  }
}

/** The message is tried again later, with no attempt used. */
export class Snooze extends Outcome {
  constructor(seconds: number) {
    super({ outcome: "snooze", afterSeconds: seconds });
  }
}

/** The message is not needed, and its key goes on. */
export class Discard extends Outcome {
  constructor(reason: string) {
    super({ outcome: "discard", reason });
  }
}

/** The message cannot succeed, and waits for an operator. */
export class Dead extends Outcome {
  constructor(reason: string) {
    super({ outcome: "dead", reason });
  }
}
