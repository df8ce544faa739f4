export type { Time } from "./call.js";
export type { Database, Transaction, TransactionOf } from "./drivers/index.js";
export {
  DuplicateId,
  DuplicateKey,
  IdempotencyConflict,
  InvalidMarker,
  InvalidMessage,
  NeedsRepair,
  Refused,
  Rejected,
  SendoffError,
  TransactionError,
} from "./errors.js";
export type { Message } from "./message.js";
export * from "./producer.js";
export * from "./receive/receiver.js";
export * from "./receive/verifier.js";
export type { SchemaOption } from "./schema.js";
