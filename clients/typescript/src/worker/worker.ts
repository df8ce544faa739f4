import { setMaxListeners } from "node:events";

import { ClaimLost, RelayError, SendoffError } from "../errors.js";
import { quoted, type SchemaOption } from "../schema.js";
import { ANSWER_TIMEOUT_MS } from "./claims.js";
import { type Handlers, type JobHandler, route } from "./handlers.js";
import { Heartbeat } from "./heartbeat.js";
import { ClaimedJob, type Envelope, type Job } from "./job.js";
import { Outcome, type Settlement } from "./outcomes.js";
import { type RelayOptions, Relays } from "./relays.js";
import { pause, retrying } from "./retrying.js";
import { Settler } from "./settler.js";

export interface WorkerOptions extends RelayOptions, SchemaOption {
  /** A queue that has `pull = {}`. */
  queue: string;
  /** The most handlers that run at once. The default is 10. */
  concurrency?: number | undefined;
  /** How long `stop` waits for handlers before it aborts their signals. The default is 25. */
  graceSeconds?: number | undefined;
  /** Is told of handlers' errors, lost claims and relays that do not answer. The default is `console.error`. */
  onError?: ((error: unknown, job?: Job) => void) | undefined;
}

interface ClaimAnswer {
  claims: { token: string; message: Envelope }[];
  timeout: number;
}

/** A worker with more free slots than this makes several calls at once, so that the relay's work overlaps its own. */
const FULL_CLAIM = 2000;
const WAIT_MS = 20_000;
const PAUSE_AFTER_EMPTY_MS = 100;
/** After the grace, aborted handlers have this long to end and be settled. */
const LAST_CHANCE_MS = 3000;
const MAX_TIMER_MS = 2 ** 31 - 1;

const DELIVERED: Settlement = { outcome: "delivered" };
const RELEASE: Settlement = { outcome: "release" };
// After a commit this changes nothing. "delivered" would lose the job if the transaction had rolled back.
const NOT_COMMITTED: Settlement = { outcome: "unknown", reason: "the transaction that called complete did not commit" };

/** Claims a queue's messages from the relays, runs a handler for each, and settles them. */
export class Worker {
  readonly #options: WorkerOptions;
  readonly #concurrency: number;
  readonly #graceMs: number;
  readonly #handler: JobHandler;
  readonly #relays: Relays;
  readonly #heartbeat: Heartbeat;
  readonly #settler: Settler;
  /** The jobs that are running, or whose outcomes no relay has yet answered for. */
  readonly #jobs = new Set<ClaimedJob>();
  readonly #stopping = new AbortController();
  readonly #ended = new AbortController();
  readonly #done: Promise<void>;
  #running = 0;
  /** The slots that claim calls in flight may fill. */
  #requested = 0;
  #hasStarted = false;
  #hasBeenAnswered = false;
  #isAdvanceDue = false;
  #refusal: RelayError | undefined;

  constructor(options: WorkerOptions, handlers: Handlers) {
    const { queue, concurrency = 10, graceSeconds = 25, schema } = options;
    if (!queue || !/^[\w.-]{1,100}$/.test(queue)) throw new TypeError("queue must be the name of a queue");
    if (!(Number.isInteger(concurrency) && concurrency >= 1)) throw new RangeError("concurrency must be a whole number from 1");
    if (!(graceSeconds >= 0)) throw new RangeError("graceSeconds must be a number, and not negative");
    quoted(schema);
    this.#options = options;
    this.#concurrency = concurrency;
    this.#graceMs = Math.min(graceSeconds * 1000, MAX_TIMER_MS);
    this.#handler = route(handlers);
    this.#relays = new Relays(options);

    const until = this.#ended.signal;
    setMaxListeners(0, until, this.#stopping.signal);
    this.#done = new Promise((resolve) => {
      until.addEventListener("abort", () => {
        resolve();
      });
    });
    this.#heartbeat = new Heartbeat(this.#relays, this.#jobs, { until, report: this.#report });
    this.#settler = new Settler(this.#relays, { until, report: this.#report }, this.#forget);
  }

  /** Works until `stop` has finished. It rejects if the relays refuse its first claim, as for a wrong token or queue. */
  async run(): Promise<void> {
    if (this.#hasStarted) throw new SendoffError("a worker runs only once; make a new one");
    this.#hasStarted = true;
    this.#advance();
    await this.#done;
    if (this.#refusal) throw this.#refusal;
  }

  /** Claims no more, releases what has not started, and waits for the running jobs to end and be settled. */
  readonly stop = (): Promise<void> => {
    if (!this.#stopping.signal.aborted) {
      this.#stopping.abort();
      void this.#enforceGrace();
      this.#advanceSoon();
    }
    return this.#done;
  };

  async #enforceGrace(): Promise<void> {
    const ended = this.#ended.signal;
    await pause(this.#graceMs, ended);
    const reason = new SendoffError("the worker is stopping, and its grace has run out");
    for (const job of this.#jobs) if (job.state !== "settling") job.abort(reason);
    await pause(LAST_CHANCE_MS, ended);
    // A job that still runs is not settled, because its next attempt would then start beside it at once.
    if (this.#jobs.size > 0) {
      this.#report(new SendoffError(`the worker stopped with ${String(this.#jobs.size)} claims open, which will run out`));
    }
    this.#ended.abort();
  }

  /** Jobs that end in the same turn of the event loop share one settle call and one claim call. */
  #advanceSoon(): void {
    if (this.#isAdvanceDue) return;
    this.#isAdvanceDue = true;
    setImmediate(() => {
      this.#isAdvanceDue = false;
      this.#advance();
    });
  }

  #advance(): void {
    this.#settler.flush();
    if (this.#stopping.signal.aborted) {
      if (this.#jobs.size === 0 && this.#requested === 0) this.#ended.abort();
      return;
    }
    for (;;) {
      // A slot is free once its handler ends, unless outcomes are piling up unsettled.
      const free = this.#concurrency - this.#requested - Math.max(this.#running, this.#jobs.size - this.#concurrency);
      if (free < (this.#requested === 0 ? 1 : FULL_CLAIM)) return;
      void this.#claim(Math.min(free, FULL_CLAIM));
    }
  }

  async #claim(max: number): Promise<void> {
    const [withdraw, began] = [this.#stopping.signal, performance.now()];
    const options = { timeoutMs: WAIT_MS + ANSWER_TIMEOUT_MS, withdraw, abort: this.#ended.signal };
    const [path, body] = [`queues/${this.#options.queue}/claim`, { max, wait: `${String(WAIT_MS)}ms` }];
    // Later refusals may pass, as when a token is being replaced.
    const isFinal = (error: unknown) => !this.#hasBeenAnswered && error instanceof RelayError && error.refused;
    this.#requested += max;
    try {
      const call = () => this.#relays.post<ClaimAnswer>(path, body, "claims", options);
      const answer = await retrying(call, { until: withdraw, report: this.#report, isFinal });
      if (answer) this.#accept(answer);
      // A relay that is stopping answers at once.
      if (answer?.claims.length === 0) await pause(Math.max(began + PAUSE_AFTER_EMPTY_MS - performance.now(), 0), withdraw);
    } catch (error) {
      this.#refusal = error as RelayError;
      void this.stop();
    }
    this.#requested -= max;
    this.#advanceSoon();
  }

  #accept({ claims, timeout }: ClaimAnswer): void {
    const { queue, schema } = this.#options;
    const stopping = this.#stopping.signal;
    this.#hasBeenAnswered = true;
    if (claims.length > 0) this.#heartbeat.cover(timeout);
    for (const { token, message } of claims) {
      const job = new ClaimedJob(token, message, queue, schema);
      this.#jobs.add(job);
      this.#running++;
      if (stopping.aborted) this.#finish(job, RELEASE);
      else this.#start(job);
    }
  }

  #start(job: ClaimedJob): void {
    try {
      const result = this.#handler(job);
      if (result === undefined) this.#succeed(job);
      else Promise.resolve(result).then(this.#succeed.bind(this, job), this.#fail.bind(this, job));
    } catch (error) {
      this.#fail(job, error);
    }
  }

  #succeed(job: ClaimedJob): void {
    this.#finish(job, job.state === "completing" ? NOT_COMMITTED : DELIVERED);
  }

  #fail(job: ClaimedJob, error: unknown): void {
    if (error instanceof Outcome) {
      this.#finish(job, error.settlement);
      return;
    }
    if (job.state !== "lost") this.#report(error, job);
    // An error does not prove that nothing took effect, so a queue that holds must not repeat the job.
    this.#finish(job, { outcome: "unknown", reason: describe(error) });
  }

  #finish(job: ClaimedJob, settlement: Settlement): void {
    this.#running--;
    this.#advanceSoon();
    if (job.state === "lost") {
      this.#jobs.delete(job);
      this.#report(ClaimLost.of(job), job);
      return;
    }
    if (job.state === "held") job.state = "settling";
    this.#settler.add(job, settlement);
  }

  readonly #forget = (jobs: ClaimedJob[], unrecorded: ClaimedJob[]): void => {
    for (const job of jobs) this.#jobs.delete(job);
    for (const job of unrecorded) if (job.state === "settling") this.#report(ClaimLost.of(job), job);
    this.#advanceSoon();
  };

  readonly #report = (error: unknown, job?: Job): void => {
    const { onError = log } = this.#options;
    // If `onError` throws, that is an uncaught exception, and not a worker that has lost count of its jobs.
    queueMicrotask(() => {
      onError(error, job);
    });
  };
}

// This leaves out the job, whose metadata does not belong in a log.
function log(error: unknown, job?: Job): void {
  console.error("%s", job ? `sendoff: message ${JSON.stringify(job.id)}:` : "sendoff:", error);
}

function describe(error: unknown): string {
  try {
    return String(error);
  } catch {
    return "the handler threw a value that has no text";
  }
}
