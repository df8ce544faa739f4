// What each message does. The consumer and the worker share it.

/** @import { TransactionSql } from "postgres" */

/**
 * @param {TransactionSql} tx
 * @param {unknown} payload
 */
export function earnPoints(tx, payload) {
  const { account, points } = /** @type {{ account: string, points: number }} */ (payload);
  return tx`insert into accounts (id, points) values (${account}, ${points})
    on conflict (id) do update set points = accounts.points + excluded.points`;
}

/**
 * @param {TransactionSql} tx
 * @param {unknown} payload
 */
export function reportBalance(tx, payload) {
  const { account, balance } = /** @type {{ account: string, balance: number }} */ (payload);
  return tx`insert into accounts (id, balance) values (${account}, ${balance})
    on conflict (id) do update set balance = excluded.balance`;
}
