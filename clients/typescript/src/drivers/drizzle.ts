import type { Driver } from "./driver.js";
import { nodePostgres, type PgClient } from "./node-postgres.js";
import { postgresJs, type PostgresJsTransaction } from "./postgres-js.js";

export interface DrizzleTransaction {
  _: { session: object };
  rollback(): never;
}

export interface Drizzle {
  _: { session: object };
  transaction<T>(work: (transaction: DrizzleTransaction) => Promise<T>): Promise<T>;
}

type Client = PgClient & PostgresJsTransaction;

/** Statements go to the driver below, because Drizzle's errors quote their parameters, and so the payload. */
function below(tx: DrizzleTransaction) {
  const { client } = tx._.session as { client?: Client };
  const driver = client && [postgresJs, nodePostgres].find((one) => one.owns(client));
  if (!driver) throw new TypeError("Sendoff works with Drizzle on node-postgres or postgres.js");
  return { driver, client };
}

export const drizzle: Driver<Drizzle, DrizzleTransaction> = {
  owns: (handle) => "_" in handle && "$with" in handle,
  remedy: "pass the tx of db.transaction(async (tx) => ...)",
  isOpen(tx) {
    if (!("rollback" in tx)) return false;
    const { driver, client } = below(tx);
    return driver.isOpen(client);
  },
  query(tx, sql, params) {
    const { driver, client } = below(tx);
    return driver.query(client, sql, params);
  },
  transact: (db, work) => db.transaction(work),
};
