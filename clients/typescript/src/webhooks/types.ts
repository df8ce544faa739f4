// What the webhooks API takes and answers. Each time is RFC 3339 text.

import type { Optional } from "../call.js";

type Settings = Optional<{
  /** Patterns, in which `*` stands for any text. */
  topics: readonly string[];
  description: string;
  /** Like `50/s` or `600/m`. */
  rate: string;
  burst: number;
  concurrency: number;
}>;

/** A new endpoint's optional fields. */
export type NewEndpoint = Settings &
  Optional<{
    headers: Record<string, string>;
    /** A secret that the customer has already. By default one is made. */
    secret: string;
  }>;

/** The fields to change. One that is left out, or is null, stays as it is. */
export type EndpointChange = Settings &
  Optional<{
    url: string;
    /** A header whose value is null is removed, and those that are not named stay. */
    headers: Record<string, string | null>;
    /** The limits to remove. */
    clear: readonly ("rate" | "burst" | "concurrency")[];
    disabled: boolean;
  }>;

/** A customer's URL, with its settings and its health. */
export interface Endpoint {
  id: string;
  url: string;
  topics: string[];
  description: string;
  /** The names of its own headers. */
  headers: string[];
  /** Attempts a second. */
  rate: number | null;
  burst: number | null;
  concurrency: number | null;
  createdAt: string;
  oldSecretExpiresAt: string | null;
  state: "active" | "failing" | "disabled";
  failingSince: string | null;
  failedAt: string | null;
  lastError: string | null;
  disabledAt: string | null;
  disabledReason: "gone" | "failing" | "manual" | null;
}

export interface CreatedEndpoint extends Endpoint {
  /** Verifies its requests. */
  secret: string;
}

/** What an endpoint answered. The customer wrote it, so escape it before you show it. */
export interface KeptReply {
  contentType: string | null;
  truncated: boolean;
  body: Buffer;
}

export interface Attempt {
  number: number;
  outcome: string;
  endedAt: string;
  durationMs: number | null;
  reason: string | null;
  status: number | null;
  reply?: KeptReply;
}

export type DeliveryState =
  | "pending" | "in_flight" | "scheduled" | "retrying" | "blocked" | "unknown" | "dead"
  | "delivered" | "discarded" | "cancelled" | "erased" | "expired";

/** One message's way to one endpoint. */
export interface Delivery {
  id: string;
  messageId: string;
  topic: string;
  createdAt: string;
  state: DeliveryState;
  /** A recovery would send it. */
  missed: boolean;
  nextAttemptAt: string | null;
  attempts: Attempt[];
}

export interface DeliveryDetail extends Delivery {
  /** It has one once an attempt has ended, while its payload is kept. It lacks the timestamp and signatures. */
  request: { url: string; headers: Record<string, string>; body: Buffer } | null;
}

export type DeliveryFilter = Optional<{
  /** "missed" takes those that a recovery would send. */
  state: DeliveryState | "missed";
  /** The last page's `next`. */
  after: string;
  limit: number;
}>;

/** Some deliveries, newest first. While there is a `next`, more may follow even an empty page. */
export interface DeliveryPage {
  items: Delivery[];
  next: string | null;
}

/** What became of a test event. */
export interface TestResult {
  messageId: string;
  delivered: boolean;
  status: number | null;
  durationMs: number;
  reason: string | null;
  reply: KeptReply | null;
}

export interface Recovery {
  /** How many are to be sent. */
  deliveries: number;
  /** If there were too many to look at, the time to recover from next. */
  next: string | null;
}

/** A link to one tenant's portal. */
export interface PortalLink {
  id: string;
  url: string;
  token: string;
  expiresAt: string;
}
