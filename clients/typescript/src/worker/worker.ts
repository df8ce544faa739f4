import { checkOptions } from "../checks.js";
import { SendoffError } from "../errors.js";
import { type Handlers, type JobHandler, route } from "./handlers.js";
import type { Job } from "./job.js";
import { RELAY_OPTIONS, type RelayOptions, Relays } from "../relays.js";
import { Session, type Settings } from "./session.js";

export interface WorkerOptions extends RelayOptions {
  /** A queue that has `pull = {}`. */
  queue: string;
  /** The most handlers that run at once. The default is 10. */
  concurrency?: number | undefined;
  /** How many more jobs may be claimed and wait for their turn. The default is 0. */
  prefetch?: number | undefined;
  /** How long a stopping worker waits for handlers before it aborts their signals. The default is 25. */
  graceSeconds?: number | undefined;
  /** Is told of handlers' errors, lost claims and relays that do not answer. The default is `console.error`. */
  onError?: ((error: unknown, job?: Job) => void) | undefined;
}

const SIGNALS = ["SIGTERM", "SIGINT"];
const MAX_TIMER_MS = 2 ** 31 - 1;

/** Claims a queue's messages from the relays, runs a handler for each, and settles them. */
export class Worker {
  readonly queue: string;
  /** Gives a job to the handler for its topic. */
  readonly handler: JobHandler;
  readonly #relayOptions: RelayOptions;
  readonly #settings: Settings;
  #session: Session | undefined;
  #isStopped = false;

  constructor(options: WorkerOptions, handlers: Handlers) {
    checkOptions(options, ["queue", "concurrency", "prefetch", "graceSeconds", "onError", ...RELAY_OPTIONS]);
    const { queue, concurrency = 10, prefetch = 0, graceSeconds = 25, onError = log } = options;
    if (!queue || !/^[\w.-]{1,100}$/.test(queue)) throw new TypeError("queue must be the name of a queue");
    if (!(Number.isInteger(concurrency) && concurrency >= 1)) throw new RangeError("concurrency must be a whole number from 1");
    if (!(Number.isInteger(prefetch) && prefetch >= 0)) throw new RangeError("prefetch must be a whole number from 0");
    if (!(graceSeconds >= 0)) throw new RangeError("graceSeconds must be a number, and not negative");
    // If `onError` throws, that is an uncaught exception, and not a worker that has lost count of its jobs.
    const report = (error: unknown, job?: Job) => {
      queueMicrotask(onError.bind(undefined, error, job));
    };
    this.queue = queue;
    this.handler = route(handlers);
    this.#relayOptions = options;
    const graceMs = Math.min(graceSeconds * 1000, MAX_TIMER_MS);
    this.#settings = { queue, handler: this.handler, concurrency, prefetch, graceMs, report };
  }

  /** Works until SIGTERM, SIGINT or `stop`. A second signal ends the grace. */
  async run(): Promise<void> {
    const onSignal = () => {
      if (this.#session?.isStopping) this.#session.endGrace();
      void this.stop();
    };
    for (const signal of SIGNALS) process.on(signal, onSignal);
    try {
      await this.serve();
    } finally {
      for (const signal of SIGNALS) process.off(signal, onSignal);
    }
  }

  /** Works until `stop`. It rejects if the relays refuse its first claim, as for a wrong token or queue. */
  async serve(): Promise<void> {
    if (this.#session) throw new SendoffError("a worker runs only once; make a new one");
    if (this.#isStopped) return;
    // The environment is read only now, so that a test can import a worker without it.
    const session = (this.#session = new Session(this.#settings, new Relays(this.#relayOptions)));
    await session.ended;
    if (session.refusal) throw session.refusal;
  }

  /** Claims no more, releases what has not started, and waits for the running jobs to end and be settled. */
  readonly stop = async (): Promise<void> => {
    this.#isStopped = true;
    this.#session?.stop();
    await this.#session?.ended;
  };
}

// This leaves out the job, whose metadata does not belong in a log.
function log(error: unknown, job?: Job): void {
  console.error("%s", job ? `sendoff: message ${JSON.stringify(job.id)}:` : "sendoff:", error);
}
