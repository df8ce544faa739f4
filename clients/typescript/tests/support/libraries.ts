// Each library, used as its own documentation says. The types are part of the test.

import { PrismaPg } from "@prisma/adapter-pg";
import { PrismaClient } from "@prisma/client";
import { sql as drizzleSql } from "drizzle-orm";
import { drizzle as drizzleOnPg } from "drizzle-orm/node-postgres";
import { drizzle as drizzleOnPostgresJs } from "drizzle-orm/postgres-js";
import knex from "knex";
import { CamelCasePlugin, Kysely, sql as kyselySql, PostgresDialect } from "kysely";
import pg from "pg";
import postgres from "postgres";
import type { Database, Transaction, TransactionOf } from "sendoff";

export interface Library {
  database: Database;
  /** The pool, passed off as a transaction. */
  pool: Transaction;
  transaction<T>(work: (tx: Transaction) => Promise<T>): Promise<T>;
  /** Runs the application's own SQL. */
  run(tx: Transaction, sql: string): PromiseLike<unknown>;
  close(): Promise<unknown>;
}

function library<Db extends Database>(
  database: Db,
  rest: Omit<Library, "database" | "run"> & { run(tx: TransactionOf<Db>, sql: string): PromiseLike<unknown> },
): Library {
  return { database, ...rest } as Library;
}

function nodePostgres(pool: pg.Pool): Library {
  return library(pool, {
    // @ts-expect-error A pool is not a transaction.
    pool,
    async transaction(work) {
      const client = await pool.connect();
      try {
        await client.query("begin");
        return await work(client).then(async (result) => (await client.query("commit"), result));
      } catch (error) {
        await client.query("rollback");
        throw error;
      } finally {
        client.release();
      }
    },
    run: (tx, sql) => tx.query(sql),
    close: () => pool.end(),
  });
}

const newPool = (connectionString: string) => new pg.Pool({ connectionString });

export const LIBRARIES: Record<string, (url: string) => Library> = {
  "node-postgres": (url) => nodePostgres(newPool(url)),

  "node-postgres without getTransactionStatus": (url) =>
    nodePostgres(newPool(url).on("connect", (client) => Object.assign(client, { getTransactionStatus: undefined }))),

  "postgres.js"(url) {
    const sql = postgres(url, { transform: postgres.camel, onnotice() {} });
    return library(sql, {
      // @ts-expect-error A pool is not a transaction.
      pool: sql,
      transaction: async (work) => (await sql.begin(async (tx) => ({ result: await work(tx) }))).result,
      run: (tx, text) => tx.unsafe(text),
      close: () => sql.end(),
    });
  },

  "Drizzle on node-postgres"(url) {
    const db = drizzleOnPg(newPool(url));
    return library(db, {
      // @ts-expect-error A pool is not a transaction.
      pool: db,
      transaction: (work) => db.transaction((tx) => work(tx)),
      run: (tx, sql) => tx.execute(drizzleSql.raw(sql)),
      close: () => db.$client.end(),
    });
  },

  "Drizzle on postgres.js"(url) {
    const db = drizzleOnPostgresJs(postgres(url, { onnotice() {} }));
    return library(db, {
      // @ts-expect-error A pool is not a transaction.
      pool: db,
      transaction: (work) => db.transaction((tx) => work(tx)),
      run: (tx, sql) => tx.execute(drizzleSql.raw(sql)),
      close: () => db.$client.end(),
    });
  },

  Kysely(url) {
    const dialect = new PostgresDialect({ pool: newPool(url) });
    const db = new Kysely<{ effects: { id: string } }>({ dialect, plugins: [new CamelCasePlugin()] });
    return library(db, {
      // @ts-expect-error A pool is not a transaction.
      pool: db,
      transaction: (work) => db.transaction().execute((trx) => work(trx)),
      run: (trx, sql) => kyselySql.raw(sql).execute(trx),
      close: () => db.destroy(),
    });
  },

  Knex(url) {
    const db = knex({ client: "pg", connection: url });
    return library(db, {
      // @ts-expect-error A pool is not a transaction.
      pool: db,
      transaction: (work) => db.transaction((trx) => work(trx)),
      run: (trx, sql) => trx.raw(sql),
      close: () => db.destroy(),
    });
  },

  Prisma(url) {
    // The default timeouts would make the tests depend on the machine's speed.
    const transactionOptions = { maxWait: 600_000, timeout: 600_000 };
    const db = new PrismaClient({ adapter: new PrismaPg({ connectionString: url }), transactionOptions });
    return library(db, {
      // @ts-expect-error A pool is not a transaction.
      pool: db,
      transaction: (work) => db.$transaction((tx) => work(tx)),
      run: (tx, sql) => tx.$executeRawUnsafe(sql),
      close: () => db.$disconnect(),
    });
  },
};
