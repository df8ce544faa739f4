import { type ChildProcess, spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";

import { newSecret, required } from "./environment.js";
import { freePort } from "./ports.js";

export const TOKEN = randomBytes(32).toString("hex");
export const WEBHOOKS_TOKEN = randomBytes(32).toString("hex");
const WEBHOOKS = { SENDOFF_WEBHOOKS_TOKEN: WEBHOOKS_TOKEN, WEBHOOKS_KEY: randomBytes(32).toString("base64") };
export const SECRET = newSecret();

/** Polls until `check` gives something true. */
export async function eventually<T>(what: string, check: () => T | Promise<T>): Promise<NonNullable<T>> {
  for (const deadline = Date.now() + 120_000; Date.now() < deadline; ) {
    const began = performance.now();
    const found = await check();
    if (found) return found;
    // A costly check must leave the processor to the work that it waits for.
    await sleep(Math.min(20 + 3 * (performance.now() - began), 300));
  }
  throw new Error(`gave up waiting until ${what}`);
}

/** Signals a process, and waits for its end. */
export async function end(child: ChildProcess, signal: NodeJS.Signals): Promise<number | null> {
  if (child.kill(signal)) await once(child, "exit");
  return child.exitCode;
}

/** A `sendoff serve` that keeps its URL when it is started again. */
export class Relay {
  readonly url: string;
  readonly #database: string;
  readonly #folder = mkdtempSync(`${tmpdir()}/sendoff-`);
  process!: ChildProcess;

  private constructor(port: number, database: string) {
    this.url = `http://127.0.0.1:${port}`;
    this.#database = database;
    process.setMaxListeners(0).on("exit", () => {
      this.process?.kill("SIGKILL");
      rmSync(this.#folder, { recursive: true });
    });
  }

  static async create(database: string): Promise<Relay> {
    return new Relay(await freePort(), database);
  }

  static async start(database: string, config: string): Promise<Relay> {
    const relay = await Relay.create(database);
    await relay.start(config);
    return relay;
  }

  async start(config?: string): Promise<void> {
    if (config) writeFileSync(`${this.#folder}/sendoff.toml`, config);
    const env = { ...WEBHOOKS, DATABASE_URL: this.#database, SECRET, SENDOFF_WORKER_TOKEN: TOKEN, SENDOFF_LOG: process.env.SENDOFF_LOG ?? "off" };
    const args = ["serve", "--listen", new URL(this.url).port];
    this.process = spawn(required("SENDOFF_BIN"), args, { cwd: this.#folder, env, stdio: ["ignore", "ignore", process.env.SENDOFF_LOG ? 2 : "ignore"] });
    await eventually("the relay is ready", () => {
      if (this.process.exitCode !== null) throw new Error("the relay has ended; set SENDOFF_LOG=info to see why");
      return fetch(`${this.url}/readyz`).then((reply) => reply.ok, () => false);
    });
  }

  end(signal: NodeJS.Signals = "SIGKILL") {
    return end(this.process, signal);
  }
}

/** The table of a queue that workers pull from. It takes the topics that start with its name. */
export const pullQueue = (name: string, settings = "") =>
  `[queues.${name}]\ntopics = ["${name}", "${name}.*"]\npull = {}\nretry.min_backoff = "10ms"\n${settings}\n`;

export const WEBHOOKS_QUEUE = `
[queues.customers]
topics = ["invoice.*"]
webhooks = { encryption_key.env = "WEBHOOKS_KEY", allow_hosts = ["127.0.0.1:*"] }
`;
