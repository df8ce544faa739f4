/** The base of Sendoff's errors. */
export class SendoffError extends Error {
  override name = this.constructor.name;
}

/** A call was given a pool, or a transaction that is not open. */
export class TransactionError extends SendoffError {}

/**
 * A request is answered with this status and text. A handler may throw it too. The relay records the text, so it must
 * not quote a payload.
 */
export class Rejected extends SendoffError {
  readonly status: number;

  constructor(status: number, message: string) {
    // A relay takes any 2xx to mean that the message is delivered.
    if (!(status >= 400 && status <= 599)) throw new RangeError("a rejection needs a status from 400 to 599");
    super(message);
    this.status = status;
  }
}

/** No relay took a call. `status` is that of the answer, if one came. */
export class RelayError extends SendoffError {
  readonly status: number | undefined;
  /** The call itself is wrong, so repeating it does not help. */
  readonly isRefusal: boolean;
  /** The field at fault as the API names it, if there is one. */
  readonly field: string | undefined;

  constructor(message: string, status?: number, options?: ErrorOptions & { field?: string | undefined }) {
    super(message, options);
    this.status = status;
    this.field = options?.field;
    this.isRefusal = status !== undefined && status < 500 && status !== 408 && status !== 429;
  }
}

/** A value in the call cannot be used. */
export class InvalidRequest extends RelayError {}
/** There is no such queue, endpoint, delivery or link. */
export class NotFound extends RelayError {}
/** The state of things does not allow the call, as when the endpoint is disabled. */
export class Conflict extends RelayError {}
/** There have been too many such calls in the last minute. */
export class TooFrequent extends RelayError {}

export const BY_STATUS: Partial<Record<number, typeof RelayError>> = {
  400: InvalidRequest,
  404: NotFound,
  409: Conflict,
  429: TooFrequent,
};

/** One of Sendoff's SQL functions refused the call, which aborted the transaction. */
export class Refused extends SendoffError {
  readonly sqlstate: string;
  /** The field at fault as SQL names it, such as `ordering_key`. */
  readonly field: string | undefined;
  readonly hint: string | undefined;

  constructor(report: Report, options?: ErrorOptions) {
    super(report.message, options);
    this.sqlstate = report.code;
    this.field = report.column ?? report.column_name;
    this.hint = report.hint;
  }
}

/** A field breaks a rule or a limit. */
export class InvalidMessage extends Refused {}
/** Another message has this id. */
export class DuplicateId extends Refused {}
/** The idempotency key was used before with another payload. */
export class IdempotencyConflict extends Refused {}
/** The idempotency key was used before, and `ifDuplicate` is `"error"`. */
export class DuplicateKey extends Refused {}
/** The schema is an incomplete copy. Its owner must run `select sendoff.repair()`. */
export class NeedsRepair extends Refused {}
/** The inbox cannot record the consumer's name or one of the message's fields. */
export class InvalidMarker extends Refused {}
/** The reply that was given to `complete` is too large. */
export class InvalidReply extends Refused {}
/** A schedule's name, expression, time zone or policy is wrong. */
export class InvalidSchedule extends Refused {}
/** A file declares the schedule, so only that file can change it. */
export class DeclaredSchedule extends Refused {}
/** The table cannot be captured, or an option is wrong. */
export class InvalidCapture extends Refused {}
/** The claim has run out or been settled, so another attempt may be running. */
export class ClaimLost extends Refused {
  /** The same error, for when a relay has said so. */
  static of({ id }: { id: string }): ClaimLost {
    return new ClaimLost({ code: "SD060", message: `the claim on message ${JSON.stringify(id)} is no longer held` });
  }
}

/** PostgreSQL's error, as a driver gives it. */
interface Report {
  code: string;
  message: string;
  hint?: string;
  column?: string;
  column_name?: string;
}

const CLASSES: [RegExp, typeof Refused][] = [
  [/^SD017$/, DuplicateId],
  [/^SD018$/, IdempotencyConflict],
  [/^SD019$/, DuplicateKey],
  [/^SD022$/, NeedsRepair],
  [/^SD060$/, ClaimLost],
  [/^SD061$/, InvalidReply],
  [/^SD08[0-4]$/, InvalidSchedule],
  [/^SD085$/, DeclaredSchedule],
  [/^SD08[6-8]$/, InvalidCapture],
  [/^SD0([01]\d|2[013]|7[5-9])$/, InvalidMessage],
  [/^SD0(3[0-6]|40)$/, InvalidMarker],
  [/^SD\d{3}$/, Refused],
];

/** Gives Sendoff's own SQLSTATEs their classes. Other errors stay as they are, for the caller's retries. */
export function typed(error: unknown): unknown {
  if (!(error instanceof Error)) return error;
  // Prisma wraps the driver's error.
  const { meta } = error as { meta?: { driverAdapterError?: Error } };
  const report = (meta?.driverAdapterError?.cause ?? meta ?? error) as Report;
  const [, Class] = CLASSES.find(([pattern]) => pattern.test(report.code)) ?? [];
  return Class ? new Class(report, { cause: error }) : error;
}
