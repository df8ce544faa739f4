import type { Driver, Param } from "./driver.js";

export interface PrismaTransaction {
  $queryRawUnsafe(sql: string, ...params: Param[]): PromiseLike<unknown>;
  /** Only the whole client has this. */
  $connect?: never;
}

export interface Prisma {
  $transaction<T>(work: (transaction: PrismaTransaction) => Promise<T>): Promise<T>;
}

export const prisma: Driver<Prisma, PrismaTransaction> = {
  owns: (handle) => "$queryRawUnsafe" in handle,
  remedy: "pass the tx of prisma.$transaction(async (tx) => ...)",
  // Prisma itself refuses a transaction that has ended.
  isOpen: (tx: { $connect?: unknown }) => tx.$connect === undefined,
  query: async (tx, sql, params) => (await tx.$queryRawUnsafe(sql, ...params)) as object[],
  transact: (client, work) => client.$transaction(work),
};
