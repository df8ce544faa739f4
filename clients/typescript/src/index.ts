export type { Time } from "./call.js";
export type { Database, Transaction, TransactionOf } from "./drivers/index.js";
export {
  ClaimLost,
  DuplicateId,
  DuplicateKey,
  IdempotencyConflict,
  InvalidMarker,
  InvalidMessage,
  NeedsRepair,
  Refused,
  Rejected,
  RelayError,
  SendoffError,
  TransactionError,
} from "./errors.js";
export type { Message } from "./message.js";
export * from "./producer.js";
export * from "./receive/receiver.js";
export * from "./receive/verifier.js";
export type { SchemaOption } from "./schema.js";
export { Claims } from "./worker/claims.js";
export type { Handlers, JobHandler } from "./worker/handlers.js";
export { complete, type CompleteOptions, type Job } from "./worker/job.js";
export { Dead, Delivered, Discard, Outcome, Release, Retry, Snooze, Unknown } from "./worker/outcomes.js";
export type { RelayOptions } from "./worker/relays.js";
export * from "./worker/worker.js";
