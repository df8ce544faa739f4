export type Param = string | null;

/** What Sendoff needs from a database library. It knows them by their shapes, and imports none. */
export interface Driver<Database, Transaction> {
  /** Whether this is one of the library's pools, clients or transactions. */
  owns(handle: object): boolean;
  /** What to pass in place of a pool. */
  remedy: string;
  /** `"ask"` means that only the server knows, because the handle still works after its transaction. */
  isOpen(handle: Transaction): boolean | "ask";
  /** Every parameter and column is text, which no library converts. */
  query(transaction: Transaction, sql: string, params: Param[]): Promise<object[]>;
  /** Runs `work` in a new transaction, and commits unless it throws. */
  transact<T>(database: Database, work: (transaction: Transaction) => Promise<T>): Promise<T | undefined>;
}
