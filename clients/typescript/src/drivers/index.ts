import { TransactionError, typed } from "../errors.js";
import type { Driver, Param } from "./driver.js";
import { type Drizzle, drizzle, type DrizzleTransaction } from "./drizzle.js";
import { type Knex, knex, type KnexTransaction } from "./knex.js";
import { type Kysely, kysely, type KyselyTransaction } from "./kysely.js";
import { nodePostgres, type PgClient, type PgPool } from "./node-postgres.js";
import { type PostgresJs, postgresJs, type PostgresJsTransaction } from "./postgres-js.js";
import { type Prisma, prisma, type PrismaTransaction } from "./prisma.js";

/** An open transaction of any supported library. A pool does not fit this type. */
export type Transaction =
  | PgClient
  | PostgresJsTransaction
  | DrizzleTransaction
  | KyselyTransaction
  | KnexTransaction
  | PrismaTransaction;

/** A pool of any supported library. */
export type Database = PgPool | PostgresJs | Drizzle | Kysely | Knex | Prisma;

type Work<Tx> = (transaction: Tx, ...rest: never[]) => never;

/** The library's own type for a transaction of this database. */
export type TransactionOf<Db> =
  Db extends { $transaction(work: Work<infer Tx>): unknown } ? Tx
  : Db extends { begin(options: string, work: Work<infer Tx>): unknown } ? Tx
  : Db extends { transaction(): { execute(work: Work<infer Tx>): unknown } } ? Tx
  : Db extends { transaction(work: Work<infer Tx>): unknown } ? Tx
  : Db extends { connect(done: (error: never, client: infer Tx, release: never) => void): void } ? NonNullable<Tx>
  : never;

// Prisma comes first, because its client has a property for each of the application's models.
const DRIVERS: Driver<Database, Transaction>[] = [prisma, drizzle, kysely, knex, postgresJs, nodePostgres];

/** PostgreSQL refuses this outside a transaction, and it writes nothing inside one. */
const PROBE = "savepoint sendoff_probe; release savepoint sendoff_probe";
const NO_ACTIVE_TRANSACTION = "25P01";

function driverOf(handle: object): Driver<Database, Transaction> {
  const driver = Object(handle) === handle && DRIVERS.find((one) => one.owns(handle));
  if (driver) return driver;
  throw new TypeError("expected an object of node-postgres, postgres.js, Drizzle, Kysely, Knex or Prisma");
}

async function isOpen(driver: Driver<Database, Transaction>, tx: Transaction): Promise<boolean> {
  const known = driver.isOpen(tx);
  if (known !== "ask") return known;
  try {
    await driver.query(tx, PROBE, []);
    return true;
  } catch (error) {
    if ((error as { code?: unknown }).code === NO_ACTIVE_TRANSACTION) return false;
    throw error;
  }
}

/** Runs a statement in an open transaction, and returns its one column of text. */
export async function select(tx: Transaction, sql: string, params: Param[] = []): Promise<string[]> {
  const driver = driverOf(tx);
  if (!(await isOpen(driver, tx))) {
    throw new TransactionError(`Sendoff needs your open transaction, to commit with your work: ${driver.remedy}`);
  }
  try {
    // The column is taken by its place, because a library may be set to rename columns.
    return (await driver.query(tx, sql, params)).map((row) => Object.values(row)[0] as string);
  } catch (error) {
    throw typed(error);
  }
}

/** Runs `work` in a new transaction, and resolves only if that has committed. */
export async function transact<T>(database: Database, work: (tx: Transaction) => Promise<T>): Promise<T> {
  const driver = driverOf(database);
  const finished = await driver.transact(database, async (tx) => {
    const result = await work(tx);
    // COMMIT reports no failure if `work` has caught an SQL error, or has rolled back. This statement does.
    await driver.query(tx, "savepoint sendoff_probe", []);
    return { result };
  });
  // After trx.rollback(), Knex resolves with nothing and does not wait for `work`.
  if (!finished) throw new TransactionError("the handler ended its transaction; throw an error to roll back");
  return finished.result;
}

/** Runs `work` in an open transaction, and undoes all of it if it throws or has caught an SQL error. */
export async function inSavepoint<T>(tx: Transaction, work: () => Promise<T>): Promise<T> {
  const driver = driverOf(tx);
  await select(tx, "savepoint sendoff_work");
  try {
    const result = await work();
    await driver.query(tx, "release savepoint sendoff_work", []);
    return result;
  } catch (error) {
    // If this fails too, the transaction cannot commit, and the first error says why.
    await driver
      .query(tx, "rollback to savepoint sendoff_work", [])
      .then(() => driver.query(tx, "release savepoint sendoff_work", []))
      .catch(() => undefined);
    throw error;
  }
}
