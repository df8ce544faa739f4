import type { Driver, Param } from "./driver.js";

export interface PostgresJsTransaction {
  unsafe(sql: string, params: Param[], options: { prepare: boolean }): PromiseLike<object[]>;
  savepoint: unknown;
}

export interface PostgresJs {
  begin(work: (transaction: PostgresJsTransaction) => unknown): PromiseLike<unknown>;
}

export const postgresJs: Driver<PostgresJs, PostgresJsTransaction> = {
  owns: (handle) => "unsafe" in handle,
  remedy: "pass the tx of sql.begin(async (tx) => ...)",
  isOpen: (sql) => "savepoint" in sql && "ask",
  // The connection's own `prepare: false` still wins.
  query: async (tx, sql, params) => await tx.unsafe(sql, params, { prepare: true }),
  transact: async <T>(sql: PostgresJs, work: (tx: PostgresJsTransaction) => Promise<T>) => (await sql.begin(work)) as T,
};
