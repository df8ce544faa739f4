import { ClaimLost } from "../errors.js";
import { extend, MAX_CLAIMS } from "./claims.js";
import type { ClaimedJob } from "./job.js";
import type { Relays } from "../relays.js";
import { retrying, type RetryingOptions } from "./retrying.js";

/** This leaves time to give up on a frozen relay and ask another. */
const BEATS_PER_TIMEOUT = 4;
const MAX_INTERVAL_MS = 10_000;
const MIN_ANSWER_TIMEOUT_MS = 500;

/** Extends the claims of a set of jobs, and tells a job when a relay says that its claim is lost. */
export class Heartbeat {
  readonly #relays: Relays;
  readonly #jobs: ReadonlySet<ClaimedJob>;
  readonly #retrying: RetryingOptions;
  #timeoutMs = 0;
  #intervalMs = Infinity;
  #timer: NodeJS.Timeout | undefined;
  #isBeating = false;

  constructor(relays: Relays, jobs: ReadonlySet<ClaimedJob>, options: RetryingOptions) {
    this.#relays = relays;
    this.#jobs = jobs;
    this.#retrying = options;
    options.until.addEventListener("abort", () => {
      clearInterval(this.#timer);
    });
  }

  /** Beats often enough for claims that last so long. */
  cover(timeoutSeconds: number): void {
    this.#timeoutMs = timeoutSeconds * 1000;
    const intervalMs = Math.min(Math.ceil(this.#timeoutMs / BEATS_PER_TIMEOUT), MAX_INTERVAL_MS);
    if (intervalMs >= this.#intervalMs || this.#retrying.until.aborted) return;
    this.#intervalMs = intervalMs;
    clearInterval(this.#timer);
    this.#timer = setInterval(() => void this.#beat(), intervalMs);
  }

  async #beat(): Promise<void> {
    if (this.#isBeating) return;
    this.#isBeating = true;
    await retrying(async () => {
      const jobs = [...this.#jobs].filter((job) => job.state !== "lost");
      while (jobs.length > 0) await this.#extend(jobs.splice(0, MAX_CLAIMS));
    }, this.#retrying);
    this.#isBeating = false;
  }

  async #extend(jobs: ClaimedJob[]): Promise<void> {
    const options = { timeoutMs: Math.max(this.#intervalMs, MIN_ANSWER_TIMEOUT_MS), abort: this.#retrying.until };
    const expires = performance.now() + this.#timeoutMs;
    const held = new Set(await extend(this.#relays, { tokens: jobs.map((job) => job.token) }, options));
    for (const job of jobs) {
      if (held.has(job.token)) job.expires = expires;
      // In any other state, the job may have ended the claim itself.
      else if (job.state === "held") job.lose(ClaimLost.of(job));
    }
  }
}
