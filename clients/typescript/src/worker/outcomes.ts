import { checkDone, checkOptions, toJson } from "../checks.js";
import { SendoffError } from "../errors.js";

const MAX_SECONDS = 100 * 365 * 86_400;
const MAX_REASON_LENGTH = 1000;
const MAX_REPLY_BYTES = 1 << 20;

/** Checks a number of seconds, and writes it as the API reads it. */
export function duration(seconds: number): string {
  if (!(seconds >= 0 && seconds <= MAX_SECONDS)) throw new RangeError("a wait must be from 0 seconds to 100 years");
  return `${String(Math.ceil(seconds * 1000))}ms`;
}

/** How a claim ends. A handler throws one, which also rolls back a transaction that it has open. */
export abstract class Outcome extends SendoffError {
  abstract readonly kind: "delivered" | "retry" | "snooze" | "discard" | "dead" | "release" | "unknown";
  /** What operators see: the first 1,000 characters of the text that was given. */
  readonly reason: string | undefined;
  /** The wait before the next attempt, as the API reads it. */
  after: string | undefined;
  /** The reply, as JSON text. */
  reply: string | undefined;

  constructor(reason?: string) {
    super(reason);
    // Half a surrogate pair is not text, and would have a whole batch of outcomes refused.
    this.reason = this.message.slice(0, MAX_REASON_LENGTH).replace(/[\p{Cc}\p{Cs}]/gu, " ") || undefined;
  }
}

/** The work is done. A handler says so by returning, and returns one of these only to give a reply. */
export class Delivered extends Outcome {
  readonly kind = "delivered";

  constructor(options: { reply?: unknown } = {}) {
    super();
    checkOptions(options, ["reply"]);
    if (options.reply === undefined) return;
    // A bad reply must fail in its own handler, and not in a call that settles other jobs too.
    this.reply = toJson("the reply", options.reply);
    if (Buffer.byteLength(this.reply) > MAX_REPLY_BYTES) throw new RangeError("a reply may have at most 1 MiB of JSON");
  }
}

/** The attempt failed, and took no effect. The next comes after the queue's backoff, and no sooner than `afterSeconds`. */
export class Retry extends Outcome {
  readonly kind = "retry";

  constructor(reason?: string, options: { afterSeconds?: number | undefined } = {}) {
    super(reason);
    checkOptions(options, ["afterSeconds"]);
    if (options.afterSeconds !== undefined) this.after = duration(options.afterSeconds);
  }
}

/** The message is tried again later, with no attempt used. */
export class Snooze extends Outcome {
  readonly kind = "snooze";

  constructor(seconds: number) {
    super();
    this.after = duration(seconds);
  }
}

/** The message is not needed, and its key goes on. */
export class Discard extends Outcome {
  readonly kind = "discard";
}

/** No retry can succeed, so the message waits for an operator. */
export class Dead extends Outcome {
  readonly kind = "dead";
}

/** The work has not started. The message goes back at once, with no attempt used. */
export class Release extends Outcome {
  readonly kind = "release";
}

/** The attempt may have taken effect. The queue's `on_unknown` decides what follows. */
export class Unknown extends Outcome {
  readonly kind = "unknown";
}

export const DELIVERED = new Delivered();

/** The outcome of a handler that returned this. One that returns an outcome means the same as if it threw it. */
export function outcomeOf(result: unknown): Outcome {
  if (result instanceof Outcome) return result;
  checkDone(result);
  return DELIVERED;
}
