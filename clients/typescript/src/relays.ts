import { isAscii } from "node:buffer";
import http from "node:http";
import https from "node:https";
import type { SecureContextOptions } from "node:tls";

import { toJson } from "./checks.js";
import { BY_STATUS, RelayError } from "./errors.js";

export interface RelayOptions {
  /** Where a relay listens, or several such URLs. The default is `SENDOFF_URL`, with commas between them. */
  url?: string | readonly string[] | undefined;
  /** The default is `SENDOFF_WORKER_TOKEN` or, for `Webhooks`, `SENDOFF_WEBHOOKS_TOKEN`. */
  token?: string | undefined;
  /** Settings for `https://`, such as your own `ca`, or a client's `cert` and `key`. */
  tls?: SecureContextOptions | undefined;
}

export const RELAY_OPTIONS = ["url", "token", "tls"] as const;

export interface CallOptions {
  /** How long each relay may be silent. */
  timeoutMs: number;
  /** Tells the relay that the caller is leaving. An answer that is already on its way still arrives. */
  withdraw?: AbortSignal;
  abort?: AbortSignal;
  /** Is called for each relay that fails, which may yet have done what it was asked. */
  onFailure?: () => void;
}

interface Call extends CallOptions {
  method: string;
  json: string | undefined;
  /** Is called once there is a connection, after which the relay may do what it was asked. */
  onConnect?: () => void;
}

// An idle connection is dropped before a relay or a usual proxy would close it under a new request.
const KEEP_ALIVE = { keepAlive: true, timeout: 30_000 };

/** Calls the API on whichever relay answers. It uses node:http, which costs far less than fetch. */
export class Relays {
  readonly #urls: URL[];
  readonly #authorization: string;
  readonly #agents: { http: http.Agent; https: https.Agent };
  #current: number;
  /** Is told when one relay has failed and another has answered. */
  onMove: ((error: RelayError) => void) | undefined;

  constructor(options: RelayOptions, tokenVariable = "SENDOFF_WORKER_TOKEN") {
    const { url = process.env.SENDOFF_URL?.match(/[^\s,]+/g), token = process.env[tokenVariable], tls } = options;
    this.#urls = [url ?? []].flat().map(parseUrl);
    if (this.#urls.length === 0) throw new TypeError("give the url of a relay, or set SENDOFF_URL");
    if (!token || !/^[!-~]+$/.test(token.trim())) {
      throw new TypeError(`give a token that is one word of ASCII, or set ${tokenVariable}`);
    }
    this.#authorization = `Bearer ${token.trim()}`;
    this.#agents = { http: new http.Agent(KEEP_ALIVE), https: new https.Agent({ ...tls, ...KEEP_ALIVE }) };
    // This spreads workers over the relays.
    this.#current = Math.floor(Math.random() * this.#urls.length);
  }

  get count(): number {
    return this.#urls.length;
  }

  /** Tries each relay once, from the last that answered, and returns the answer's `list` with its other fields. */
  async post<Answer>(path: string, body: object, list: keyof Answer & string, options: CallOptions): Promise<Answer> {
    const call = { ...options, method: "POST", json: JSON.stringify(body) };
    const [first, errors] = [this.#current, [] as RelayError[]];
    for (let step = 0; step < this.#urls.length && !options.withdraw?.aborted; step++) {
      const at = (first + step) % this.#urls.length;
      const url = new URL(`api/v1/${path}`, this.#urls[at]);
      try {
        const answer = readAnswer(url, await this.#exchange(url, call), list);
        const [cause] = errors;
        if (cause && this.#current !== at) {
          this.#current = at;
          this.onMove?.(new RelayError(`moved to ${url.host}, because ${cause.message}`, cause.status, { cause }));
        }
        return answer as Answer;
      } catch (error) {
        options.abort?.throwIfAborted();
        options.onFailure?.();
        errors.push(error as RelayError);
      }
    }
    options.withdraw?.throwIfAborted();
    // The call is refused only if every relay refuses it.
    throw errors.reduce((chosen, error) => (chosen.isRefusal && !error.isRefusal ? error : chosen));
  }

  /** Makes a call that may not be safe to repeat, on the first relay that it can connect to. */
  async once(method: string, path: string, body: object | undefined, timeoutMs: number): Promise<unknown> {
    const [json, first] = [body && toJson("a field", body), this.#current];
    for (let step = 1; ; step++) {
      const url = new URL(`api/v1/${path}`, this.#urls[(first + step - 1) % this.#urls.length]);
      let isConnected = false as boolean;
      try {
        return readAnswer(url, await this.#exchange(url, { method, json, timeoutMs, onConnect: () => (isConnected = true) }));
      } catch (error) {
        this.#current = (first + step) % this.#urls.length;
        if (isConnected || step === this.#urls.length) throw error;
      }
    }
  }

  #exchange(url: URL, { method, json, timeoutMs, withdraw, abort, onConnect }: Call): Promise<Reply> {
    return new Promise((resolve, reject) => {
      const request = http.request(url, {
        method,
        agent: url.protocol === "https:" ? this.#agents.https : this.#agents.http,
        headers: { authorization: this.#authorization, "content-type": "application/json" },
        ...(abort && { signal: abort }),
      });
      if (onConnect) {
        request.on("socket", (socket) => {
          if (request.reusedSocket) onConnect();
          else socket.once(url.protocol === "https:" ? "secureConnect" : "connect", onConnect);
        });
      }
      const fail = (cause: NodeJS.ErrnoException) => {
        reject(new RelayError(`${url.href} did not answer: ${cause.message || String(cause.code)}`, undefined, { cause }));
      };
      // If a handler has blocked the event loop, the answer may be here unread. So the loop gets one more turn.
      let lastTurn: NodeJS.Immediate | undefined;
      const giveUp = () => request.destroy(new Error(`nothing came in ${String(timeoutMs)} ms`));
      const timer = setTimeout(() => (lastTurn = setImmediate(giveUp)), timeoutMs);
      const progress = () => {
        clearImmediate(lastTurn);
        timer.refresh();
      };
      // Closing only our half lets us read claims that the relay has sent, and so release them.
      const hangUp = () => (request.writableFinished ? request.socket?.end() : request.destroy());
      withdraw?.addEventListener("abort", hangUp);
      request.on("close", () => {
        clearTimeout(timer);
        clearImmediate(lastTurn);
        withdraw?.removeEventListener("abort", hangUp);
      });
      request.on("error", fail).on("finish", progress).on("response", progress).end(json);
      request.on("response", (response) => {
        withdraw?.removeEventListener("abort", hangUp);
        const chunks: Buffer[] = [];
        response.on("error", fail).on("data", progress).on("data", (chunk: Buffer) => chunks.push(chunk));
        response.on("end", () => {
          resolve({ status: response.statusCode ?? 0, body: Buffer.concat(chunks) });
        });
      });
    });
  }
}

interface Reply {
  status: number;
  body: Buffer;
}

function parseUrl(text: string): URL {
  const url = URL.canParse(text) ? new URL(text) : undefined;
  if (!url || !/^https?:$/.test(url.protocol) || url.username || url.password || url.search || url.hash) {
    throw new TypeError("a relay's url must be like http://127.0.0.1:8080 or https://relay.example, with no password or query");
  }
  if (!url.pathname.endsWith("/")) url.pathname += "/";
  return url;
}

/** A good answer has `list`, if that is named. */
function readAnswer(url: URL, { status, body }: Reply, list?: string): unknown {
  const answer = status === 204 ? {} : parseJson(body);
  if (status >= 200 && status < 300 && answer && (list === undefined || Array.isArray(answer[list]))) return answer;
  const answered = `${url.href} answered ${String(status)}`;
  if (typeof answer?.error !== "string") throw new RelayError(`${answered}: this is not an answer of Sendoff's API`, status);
  throw new (BY_STATUS[status] ?? RelayError)(`${answered}: ${answer.error}`, status, { field: answer.field as string | undefined });
}

function parseJson(body: Buffer): Record<string, unknown> | null {
  try {
    return JSON.parse(body.toString(isAscii(body) ? "latin1" : "utf8")) as Record<string, unknown> | null;
  } catch {
    // A proxy's error page is not JSON. The parser's own error could quote a payload.
    return null;
  }
}
