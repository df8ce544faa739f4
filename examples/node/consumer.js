// Applies each delivery once. It reads DATABASE_URL, WEBHOOK_SECRET, CONSUMER and PORT.

import { createServer } from "node:http";

import { Receiver, Rejected } from "sendoff";

import { earnPoints, reportBalance } from "./accounts.js";
import { sql } from "./database.js";

const receiver = new Receiver(
  {
    database: sql,
    consumer: process.env.CONSUMER ?? "accounts",
    secret: process.env.WEBHOOK_SECRET,
    // Points add up in any order, but a late balance must not replace a newer one.
    inOrder: (message) => (message.topic === "balance.reported" ? message.orderingKey : null),
  },
  (tx, message) => {
    if (message.topic === "points.earned") return earnPoints(tx, message.json());
    if (message.topic === "balance.reported") return reportBalance(tx, message.json());
    throw new Rejected(422, "this consumer does not take that topic");
  },
);

// The most metadata that a message can have makes more headers than Node's default allows.
const server = createServer({ maxHeaderSize: 64 << 10 }, receiver.node);
server.listen(Number(process.env.PORT ?? 8080), "127.0.0.1", () => {
  const { port } = /** @type {import("node:net").AddressInfo} */ (server.address());
  console.log(`listening on 127.0.0.1:${port}`);
});
