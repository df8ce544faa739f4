export type { Time } from "./call.js";
export * from "./capture.js";
export type { Database, Transaction, TransactionOf } from "./drivers/index.js";
export {
  ClaimLost,
  Conflict,
  DeclaredSchedule,
  DuplicateId,
  DuplicateKey,
  IdempotencyConflict,
  InvalidCapture,
  InvalidMarker,
  InvalidMessage,
  InvalidReply,
  InvalidRequest,
  InvalidSchedule,
  NeedsRepair,
  NotFound,
  Refused,
  Rejected,
  RelayError,
  SendoffError,
  TooFrequent,
  TransactionError,
} from "./errors.js";
export type { Message } from "./message.js";
export * from "./producer.js";
export * from "./receive/receiver.js";
export * from "./receive/verifier.js";
export type { RelayOptions } from "./relays.js";
export * from "./schedules.js";
export type { SchemaOption } from "./schema.js";
export { Claims } from "./worker/claims.js";
export type { Handlers, JobHandler } from "./worker/handlers.js";
export { complete, type CompleteOptions, type Job } from "./worker/job.js";
export { Dead, Delivered, Discard, Outcome, Release, Retry, Snooze, Unknown } from "./worker/outcomes.js";
export * from "./worker/worker.js";
