import type { Driver, Param } from "./driver.js";

export interface KnexTransaction {
  raw(sql: string): { options(options: { values: Param[] }): PromiseLike<unknown> };
  isCompleted(): boolean;
}

export interface Knex {
  raw: unknown;
  transaction<T>(work: (transaction: KnexTransaction) => Promise<T>): Promise<T>;
}

export const knex: Driver<Knex, KnexTransaction> = {
  owns: (handle) => "raw" in handle && "queryBuilder" in handle,
  remedy: "pass the trx of knex.transaction(async (trx) => ...)",
  isOpen: (trx) => "isCompleted" in trx && !trx.isCompleted(),
  async query(trx, sql, values) {
    try {
      // As options the values go straight to node-postgres. Knex can quote its bindings in an error.
      return ((await trx.raw(sql).options({ values })) as { rows: object[] }).rows;
    } catch (error) {
      // Knex puts the statement before PostgreSQL's message.
      if (error instanceof Error) error.message = error.message.replace(`${sql} - `, "");
      throw error;
    }
  },
  transact: (db, work) => db.transaction(work),
};
