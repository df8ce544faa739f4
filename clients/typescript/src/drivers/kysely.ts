import { randomUUID } from "node:crypto";

import type { Driver } from "./driver.js";

export interface KyselyTransaction {
  readonly isTransaction: true;
  executeQuery(query: never): Promise<{ rows: unknown[] }>;
}

export interface Kysely {
  transaction(): { execute<T>(work: (transaction: KyselyTransaction) => Promise<T>): Promise<T> };
}

export const kysely: Driver<Kysely, KyselyTransaction> = {
  owns: (handle) => "selectFrom" in handle,
  remedy: "pass the trx of db.transaction().execute(async (trx) => ...)",
  isOpen: (trx: { isTransaction: boolean }) => trx.isTransaction && "ask",
  async query(trx, sql, parameters) {
    // This is what Kysely's CompiledQuery.raw makes.
    const query = { kind: "RawNode", sqlFragments: [sql], parameters: [] };
    const { rows } = await trx.executeQuery({ sql, parameters, query, queryId: { queryId: randomUUID() } } as never);
    return rows as object[];
  },
  transact: (db, work) => db.transaction().execute(work),
};
