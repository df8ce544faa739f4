import { setMaxListeners } from "node:events";

import { ClaimLost, RelayError, SendoffError } from "../errors.js";
import type { JobHandler } from "./handlers.js";
import { Heartbeat } from "./heartbeat.js";
import { type Claim, ClaimedJob, type Job } from "./job.js";
import type { Outcome } from "./outcomes.js";
import type { Relays } from "../relays.js";
import { pause, retrying } from "./retrying.js";
import { Runner } from "./runner.js";
import { Settler } from "./settler.js";

export interface Settings {
  queue: string;
  handler: JobHandler;
  concurrency: number;
  prefetch: number;
  graceMs: number;
  report: (error: unknown, job?: Job) => void;
}

interface ClaimAnswer {
  claims: Claim[];
  timeout: number;
}

/** A worker with more room than this makes several calls at once, so that the relay's work overlaps its own. */
const FULL_CLAIM = 2000;
const WAIT_MS = 30_000;
/** A frozen relay looks like an idle one until the wait is over, so the wait is short if there is another to go to. */
const SHORT_WAIT_MS = 5000;
/** After the wait, a relay has this long to answer. */
const CLAIM_MARGIN_MS = 5000;
const PAUSE_AFTER_EMPTY_MS = 100;
/** After the grace, aborted handlers have this long to end and be settled. */
const LAST_WAIT_MS = 2000;

/** One run of a worker. It claims while it has room, and then stops in order. */
export class Session {
  readonly #settings: Settings;
  readonly #relays: Relays;
  readonly #runner: Runner;
  readonly #heartbeat: Heartbeat;
  readonly #settler: Settler;
  /** Each job, from its claim until a relay has answered for its outcome. */
  readonly #jobs = new Set<ClaimedJob>();
  readonly #stopping = new AbortController();
  readonly #hurrying = new AbortController();
  readonly #ended = new AbortController();
  /** How many jobs the claim calls in flight may bring. */
  #requested = 0;
  #hasBeenAnswered = false;
  #isAdvanceDue = false;
  /** Why the session stopped by itself. */
  refusal: RelayError | undefined;
  readonly ended = new Promise((resolve) => {
    this.#ended.signal.addEventListener("abort", resolve);
  });

  constructor(settings: Settings, relays: Relays) {
    const [until, stopping, { report }] = [this.#ended.signal, this.#stopping.signal, settings];
    setMaxListeners(0, until, stopping);
    this.#settings = settings;
    this.#relays = relays;
    relays.onMove = report;
    this.#runner = new Runner({ ...settings, stopping, finish: this.#finish });
    this.#heartbeat = new Heartbeat(relays, this.#jobs, { until, report });
    this.#settler = new Settler(relays, { until, report }, this.#forget);
    this.#advance();
  }

  get isStopping(): boolean {
    return this.#stopping.signal.aborted;
  }

  stop(): void {
    if (this.isStopping) return;
    this.#stopping.abort();
    void this.#enforceGrace();
    this.#advanceSoon();
  }

  endGrace(): void {
    this.#hurrying.abort();
  }

  async #enforceGrace(): Promise<void> {
    await pause(this.#settings.graceMs, this.#hurrying.signal);
    this.#runner.interrupt();
    await pause(LAST_WAIT_MS, this.#ended.signal);
    // A job that still runs is not settled, because its next attempt would then start beside it at once.
    const left = this.#jobs.size;
    if (left > 0) this.#settings.report(new SendoffError(`the worker stopped with ${String(left)} claims open, which will run out`));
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
    this.#runner.startWaiting();
    this.#settler.flush();
    if (!this.isStopping) {
      this.#fill();
    } else if (this.#jobs.size === 0 && this.#requested === 0) {
      this.#ended.abort();
      this.endGrace();
    }
  }

  #fill(): void {
    const capacity = this.#settings.concurrency + this.#settings.prefetch;
    // A job leaves room once its handler ends, unless outcomes are piling up unsettled.
    const taken = Math.max(this.#runner.unfinished, this.#jobs.size - capacity);
    for (let room; (room = capacity - taken - this.#requested) >= (this.#requested === 0 ? 1 : FULL_CLAIM); ) {
      void this.#claim(Math.min(room, FULL_CLAIM));
    }
  }

  async #claim(max: number): Promise<void> {
    const { queue, report } = this.#settings;
    const [withdraw, began] = [this.#stopping.signal, performance.now()];
    const waitMs = this.#relays.count > 1 ? SHORT_WAIT_MS : WAIT_MS;
    const options = { timeoutMs: waitMs + CLAIM_MARGIN_MS, withdraw, abort: this.#ended.signal };
    const body = { max, wait: `${String(waitMs)}ms` };
    const call = () => this.#relays.post<ClaimAnswer>(`queues/${queue}/claim`, body, "claims", options);
    // At the start a refusal means a wrong setting. Later it may be a deploy under way.
    const isFinal = (error: unknown) => !this.#hasBeenAnswered && error instanceof RelayError && error.isRefusal;
    this.#requested += max;
    try {
      const answer = await retrying(call, { until: withdraw, report, isFinal });
      this.#hasBeenAnswered = true;
      if (answer?.claims.length) this.#accept(answer);
      // A relay that is stopping answers at once.
      else await pause(Math.max(began + PAUSE_AFTER_EMPTY_MS - performance.now(), 0), withdraw);
    } catch (error) {
      this.refusal = error as RelayError;
      this.stop();
    }
    this.#requested -= max;
    this.#advanceSoon();
  }

  #accept({ claims, timeout }: ClaimAnswer): void {
    const expires = performance.now() + timeout * 1000;
    const jobs = claims.map((claim) => new ClaimedJob(this.#settings.queue, claim, expires));
    for (const job of jobs) this.#jobs.add(job);
    this.#heartbeat.cover(timeout);
    this.#runner.add(jobs);
    this.#runner.startWaiting();
  }

  readonly #finish = (job: ClaimedJob, outcome: Outcome): void => {
    if (job.state === "lost") {
      this.#forget([job], [job]);
    } else {
      if (job.state === "held") job.state = "settling";
      this.#settler.add(job, outcome);
      this.#advanceSoon();
    }
  };

  readonly #forget = (jobs: ClaimedJob[], unrecorded: ClaimedJob[]): void => {
    for (const job of jobs) this.#jobs.delete(job);
    for (const job of unrecorded) if (job.state !== "completing") this.#settings.report(ClaimLost.of(job), job);
    this.#advanceSoon();
  };
}
