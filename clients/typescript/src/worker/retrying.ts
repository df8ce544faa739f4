import { setTimeout } from "node:timers/promises";

const FIRST_BACKOFF_MS = 25;
const MAX_BACKOFF_MS = 1000;

export interface RetryingOptions {
  until: AbortSignal;
  /** Is told only of the first failure, so that an outage does not flood the log. */
  report(error: unknown): void;
  isFinal?(error: unknown): boolean;
}

/** Sleeps, but not past the signal. */
export const pause = (ms: number, signal: AbortSignal) => setTimeout(ms, undefined, { signal }).catch(() => undefined);

/** Repeats a call until it succeeds. It gives `undefined` if the signal comes first. */
export async function retrying<T>(call: () => Promise<T>, options: RetryingOptions): Promise<T | undefined> {
  const isOver = () => options.until.aborted;
  for (let failures = 0; !isOver(); failures++) {
    try {
      return await call();
    } catch (error) {
      if (options.isFinal?.(error)) throw error;
      if (failures === 0 && !isOver()) options.report(error);
    }
    await pause(Math.min(FIRST_BACKOFF_MS * 2 ** failures, MAX_BACKOFF_MS) * (0.5 + Math.random() / 2), options.until);
  }
  return undefined;
}
