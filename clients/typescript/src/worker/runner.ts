import { SendoffError } from "../errors.js";
import type { JobHandler } from "./handlers.js";
import type { ClaimedJob } from "./job.js";
import { DELIVERED, Outcome, outcomeOf, Release, Retry, Unknown } from "./outcomes.js";

const RELEASE = new Release();
const INTERRUPTED = new Unknown("the worker interrupted the handler");
// After a commit this changes nothing. "delivered" would lose the job if the transaction had rolled back.
const UNLESS_COMMITTED = new Retry("the handler called complete, and its transaction did not commit");

export interface RunnerOptions {
  handler: JobHandler;
  concurrency: number;
  /** Once this is aborted, jobs are released and not started. */
  stopping: AbortSignal;
  report(error: unknown, job: ClaimedJob): void;
  finish(job: ClaimedJob, outcome: Outcome): void;
}

/** Runs a handler on each job in turn, up to the worker's concurrency, and finds its outcome. */
export class Runner {
  readonly #options: RunnerOptions;
  /** The jobs that have not started, as each claim call gave them, with each list reversed. */
  readonly #waiting: ClaimedJob[][] = [];
  readonly #running = new Set<ClaimedJob>();
  #unfinished = 0;

  constructor(options: RunnerOptions) {
    this.#options = options;
  }

  /** How many jobs are waiting or running. */
  get unfinished(): number {
    return this.#unfinished;
  }

  add(jobs: ClaimedJob[]): void {
    this.#unfinished += jobs.length;
    this.#waiting.push(jobs.reverse());
  }

  startWaiting(): void {
    const { concurrency, stopping } = this.#options;
    while (this.#waiting[0] && (stopping.aborted || this.#running.size < concurrency)) {
      const job = this.#waiting[0].pop();
      if (!job) this.#waiting.shift();
      else if (stopping.aborted || !job.mayStart()) this.#finish(job, RELEASE);
      else this.#start(job);
    }
  }

  interrupt(): void {
    const reason = new SendoffError("the worker is stopping, and its grace has run out");
    for (const job of this.#running) job.abort(reason);
  }

  #start(job: ClaimedJob): void {
    let result;
    try {
      result = this.#options.handler(job);
    } catch (error) {
      this.#threw(job, error);
      return;
    }
    if (result === undefined) {
      this.#returned(job, result);
    } else {
      this.#running.add(job);
      Promise.resolve(result).then(this.#returned.bind(this, job), this.#threw.bind(this, job));
    }
  }

  #returned(job: ClaimedJob, result: unknown): void {
    let outcome;
    try {
      outcome = outcomeOf(result);
    } catch (error) {
      this.#threw(job, error);
      return;
    }
    // A handler that was told to stop may have returned for that reason alone.
    this.#finish(job, outcome === DELIVERED && job.isAborted ? INTERRUPTED : outcome);
  }

  #threw(job: ClaimedJob, error: unknown): void {
    if (!(error instanceof Outcome) && job.state !== "lost") this.#options.report(error, job);
    // An error does not prove that nothing took effect, so a queue that holds must not repeat the job.
    this.#finish(job, error instanceof Outcome ? error : new Unknown(describe(error)));
  }

  #finish(job: ClaimedJob, outcome: Outcome): void {
    this.#running.delete(job);
    this.#unfinished--;
    this.#options.finish(job, outcome.kind === "delivered" && job.state === "completing" ? UNLESS_COMMITTED : outcome);
  }
}

function describe(error: unknown): string {
  try {
    return String(error);
  } catch {
    return "the handler threw a value that has no text";
  }
}
