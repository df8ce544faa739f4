import { RelayError } from "../errors.js";
import { ANSWER_TIMEOUT_MS, type Entry, MAX_CLAIMS, settle, toEntry } from "./claims.js";
import type { ClaimedJob } from "./job.js";
import type { Outcome } from "./outcomes.js";
import type { Relays } from "../relays.js";
import { retrying, type RetryingOptions } from "./retrying.js";

/** So many outcomes are worth a call of their own. Fewer wait for the calls in flight. */
const FULL_BATCH = 500;
const MAX_BODY_BYTES = 4 << 20;
/** The most that an entry takes besides its reason and reply, each of whose characters takes up to three bytes. */
const ENTRY_BYTES = 300;

interface Batch {
  jobs: ClaimedJob[];
  entries: Entry[];
  bytes: number;
}

/** Sends outcomes in batches, and keeps each batch until a relay has answered for it. */
export class Settler {
  readonly #relays: Relays;
  readonly #retrying: RetryingOptions;
  readonly #onAnswer: (jobs: ClaimedJob[], unrecorded: ClaimedJob[]) => void;
  readonly #batches: Batch[] = [];
  #calls = 0;

  constructor(relays: Relays, options: RetryingOptions, onAnswer: (jobs: ClaimedJob[], unrecorded: ClaimedJob[]) => void) {
    this.#relays = relays;
    this.#retrying = { ...options, isFinal: (error) => error instanceof RelayError && [400, 413].includes(error.status ?? 0) };
    this.#onAnswer = onAnswer;
  }

  add(job: ClaimedJob, outcome: Outcome): void {
    const bytes = ENTRY_BYTES + 3 * ((outcome.reason?.length ?? 0) + (outcome.reply?.length ?? 0));
    let batch = this.#batches.at(-1);
    if (!batch || batch.jobs.length === MAX_CLAIMS || batch.bytes + bytes > MAX_BODY_BYTES) {
      this.#batches.push((batch = { jobs: [], entries: [], bytes: 0 }));
    }
    batch.jobs.push(job);
    batch.entries.push(toEntry(job.token, outcome));
    batch.bytes += bytes;
  }

  flush(): void {
    while (this.#batches[0] && (this.#calls === 0 || this.#batches[0].jobs.length >= FULL_BATCH)) {
      void this.#send(this.#batches.shift() as Batch);
    }
  }

  async #send({ jobs, entries }: Batch): Promise<void> {
    this.#calls++;
    let unrecorded: ClaimedJob[] = [];
    try {
      let failures = 0;
      const options = { timeoutMs: ANSWER_TIMEOUT_MS, abort: this.#retrying.until, onFailure: () => failures++ };
      const recorded = await retrying(() => settle(this.#relays, entries, options), this.#retrying);
      // The answer to a repeat leaves out what the first call recorded, so it does not show which claims were lost.
      if (recorded && failures === 0 && recorded.length < jobs.length) {
        const tokens = new Set(recorded);
        unrecorded = jobs.filter((job) => !tokens.has(job.token));
      }
    } catch (error) {
      // Repeating this body cannot help. Its claims run out, so no message is lost.
      this.#retrying.report(error);
    }
    this.#calls--;
    this.#onAnswer(jobs, unrecorded);
  }
}
