import type { Driver, Param } from "./driver.js";

export interface PgClient {
  query(sql: string, params?: Param[]): Promise<{ rows: object[] }>;
  escapeLiteral(text: string): string;
  getTransactionStatus?(): string | null;
}

interface PooledClient extends PgClient {
  on(event: "error", listener: () => void): unknown;
  off(event: "error", listener: () => void): unknown;
  release(close: boolean): void;
}

export interface PgPool {
  totalCount: number;
  connect(): Promise<PooledClient>;
}

export const nodePostgres: Driver<PgPool, PgClient> = {
  owns: (handle) => "query" in handle && "connect" in handle,
  remedy: 'pass a client from pool.connect(), after client.query("begin")',
  isOpen: (client) => !("totalCount" in client) && (client.getTransactionStatus?.() === "T" || "ask"),
  query: async (client, sql, params) => (await client.query(sql, params)).rows,

  async transact(pool, work) {
    if (!("totalCount" in pool)) throw new TypeError("pass a pg.Pool, as requests cannot share a client");
    const client = await pool.connect();
    // A lost connection fails the query, and would also end the process if nothing listened.
    const ignore = () => undefined;
    client.on("error", ignore);
    let broken = false;
    try {
      await client.query("begin");
      const result = await work(client);
      await client.query("commit");
      return result;
    } catch (error) {
      await client.query("rollback").catch(() => (broken = true));
      throw error;
    } finally {
      client.off("error", ignore);
      client.release(broken);
    }
  },
};
