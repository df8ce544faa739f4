// Records a purchase and its message in one transaction: node producer.js ACCOUNT POINTS

import { enqueue } from "sendoff";

import { sql } from "./database.js";

const account = process.argv[2];
const points = Number(process.argv[3]);
if (!Number.isInteger(points)) {
  console.error("usage: node producer.js ACCOUNT POINTS");
  process.exit(2);
}

await sql.begin(async (tx) => {
  await tx`insert into purchases (account, points) values (${account}, ${points})`;
  await enqueue(tx, "points.earned", { account, points }, { orderingKey: account });
});
await sql.end();
