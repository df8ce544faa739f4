import { checkOptions } from "../checks.js";
import { Rejected } from "../errors.js";
import type { Message } from "../message.js";
import { decode } from "./decode.js";
import { type HeaderMap, isListed, parseSecret, signBody, signHeaders } from "./signature.js";

export interface VerifierOptions {
  /** The queue's signing secret, or several of which one must match. A missing one is an error at once. */
  secret: string | undefined | readonly (string | undefined)[];
  /** How far a request's timestamp may be from the clock. The default is 300. */
  toleranceSeconds?: number | undefined;
  /** The default is 2 MiB, which fits 1 MiB of payload in every format. */
  maxBodyBytes?: number | undefined;
}

/** Headers as Fetch or node:http gives them. */
export type RequestHeaders = Iterable<[string, string]> | Record<string, string | string[] | undefined>;
/** A body that has been read, or its stream. */
export type RequestBody = Uint8Array | AsyncIterable<Uint8Array> | null;

/** Checks both signatures of a request, and reads its message. */
export class Verifier {
  readonly #keys: Buffer[];
  readonly #toleranceSeconds: number;
  readonly #maxBodyBytes: number;

  constructor(options: VerifierOptions) {
    checkOptions(options, ["secret", "toleranceSeconds", "maxBodyBytes"]);
    const { secret, toleranceSeconds = 300, maxBodyBytes = 2 << 20 } = options;
    this.#keys = [secret].flat().map(parseSecret);
    if (this.#keys.length === 0) throw new TypeError("give at least one secret");
    if (!(toleranceSeconds >= 0 && maxBodyBytes >= 0)) {
      throw new RangeError("toleranceSeconds and maxBodyBytes must be numbers, and not negative");
    }
    this.#toleranceSeconds = toleranceSeconds;
    this.#maxBodyBytes = maxBodyBytes;
  }

  /** Returns the message, or throws `Rejected`. */
  async verify(requestHeaders: RequestHeaders, requestBody: RequestBody): Promise<Message> {
    const headers = toMap(requestHeaders);
    // The headers come first, so that a sender with no secret cannot make us buffer a body.
    this.#check(headers, "sendoff-signature", (key) => signHeaders(key, headers));
    if (!(Math.abs(Date.now() / 1000 - Number(headers.get("webhook-timestamp"))) <= this.#toleranceSeconds)) {
      throw new Rejected(401, "webhook-timestamp is too far from the receiver's time; check both clocks");
    }
    const body = await this.#read(requestBody);
    this.#check(headers, "webhook-signature", (key) => signBody(key, headers, body));
    return decode(headers, body);
  }

  #check(headers: HeaderMap, name: string, sign: (key: Buffer) => string): void {
    const list = headers.get(name);
    if (list === undefined) throw new Rejected(401, `the request has no ${name} header; give the queue a secret`);
    if (this.#keys.some((key) => isListed(list, sign(key)))) return;
    throw new Rejected(
      401,
      `${name} does not match; check that both ends have the same secret, and that no proxy changes the request`,
    );
  }

  async #read(body: RequestBody): Promise<Buffer> {
    const chunks = [];
    let size = 0;
    try {
      for await (const chunk of body instanceof Uint8Array ? [body] : (body ?? [])) {
        size += chunk.length;
        // The excess is read and dropped. Left unread, it would hold up the connection's next request.
        if (size <= this.#maxBodyBytes) chunks.push(chunk);
      }
    } catch {
      throw new Rejected(400, "the body was cut short");
    }
    if (size <= this.#maxBodyBytes) return Buffer.concat(chunks);
    throw new Rejected(413, `the body is over ${String(this.#maxBodyBytes)} bytes; raise maxBodyBytes`);
  }
}

function toMap(headers: RequestHeaders): HeaderMap {
  const entries = Symbol.iterator in headers ? [...headers] : Object.entries(headers);
  const given = entries.filter(([, value]) => value !== undefined);
  return new Map(given.map(([name, value]) => [name.toLowerCase(), String(value)]));
}
