import { randomUUID } from "node:crypto";

import type { Message } from "sendoff";

export const newMessage = (fields: Partial<Message> = {}): Message => ({
  id: randomUUID(),
  queue: "orders",
  topic: "orders.placed",
  payload: Buffer.from("{}"),
  contentType: "application/json",
  payloadVersion: 1,
  metadata: {},
  orderingKey: null,
  tenant: null,
  idempotencyKey: null,
  availableAt: null,
  expiresAt: null,
  createdAt: "2026-03-01T09:30:00.123456Z",
  attempt: 1,
  sequence: 1n,
  claim: null,
  json: () => ({}),
  ...fields,
});

export const read = async (reply: Response | Promise<Response>) => `${(await reply).status} ${await (await reply).text()}`;
