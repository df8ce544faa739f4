import type { IncomingMessage, ServerResponse } from "node:http";

import { call } from "../call.js";
import { checkDone, checkOptions } from "../checks.js";
import { type Database, inSavepoint, transact, type Transaction, type TransactionOf } from "../drivers/index.js";
import { Rejected } from "../errors.js";
import type { Message } from "../message.js";
import { quoted, type SchemaOption } from "../schema.js";
import { type RequestBody, type RequestHeaders, Verifier, type VerifierOptions } from "./verifier.js";

export interface ReceiverOptions<Db> extends VerifierOptions, SchemaOption {
  /** The pool of the database that has the inbox and your tables. */
  database: Db;
  /** The name under which the inbox remembers messages. All your replicas share it. */
  consumer: string;
  /** Gives the key, if any, within which a message is skipped once a later one has been applied. */
  inOrder?: ((message: Message) => string | null) | undefined;
  /** Is told of each error that makes the reply a 500. The default is `console.error`. */
  onError?: ((error: unknown) => void) | undefined;
}

/** Applies a message in `tx`. If it throws, nothing commits and the relay tries again. */
export type Handler<Tx> = (tx: Tx, message: Message) => unknown;

/** Only a `new` message is given to the handler. */
export type InboxAnswer = "new" | "duplicate" | "stale" | "too_old";

type NodeRequest = IncomingMessage & { body?: unknown };

// Each reply needs its own headers, because a server such as Hono adds the length to them.
const plainText = () => ({ "content-type": "text/plain; charset=utf-8" });

/** Verifies deliveries, and runs a handler once for each message, in one transaction with the inbox's marker. */
export class Receiver<Db extends Database> {
  readonly #options: ReceiverOptions<Db>;
  readonly #handler: Handler<TransactionOf<Db>>;
  readonly #verifier: Verifier;

  constructor(options: ReceiverOptions<Db>, handler: Handler<TransactionOf<Db>>) {
    checkOptions(options, ["database", "consumer", "secret", "inOrder", "toleranceSeconds", "maxBodyBytes", "onError", "schema"]);
    const { secret, toleranceSeconds, maxBodyBytes } = options;
    // A bad name should stop the program from starting, and not fail each request.
    quoted(options.schema);
    this.#options = options;
    this.#handler = handler;
    this.#verifier = new Verifier({ secret, toleranceSeconds, maxBodyBytes });
  }

  /** A route for Express, or a listener for node:http. */
  readonly node = (request: NodeRequest, response: ServerResponse): void => {
    this.#reply(request.headers, bodyOf(request))
      .then(([status, text]) => response.writeHead(status, plainText()).end(text))
      .catch(() => response.destroy());
  };

  /** A route for a server that takes a Request and gives a Response. */
  readonly fetch = async (request: Request): Promise<Response> => {
    const [status, text] = await this.#reply(request.headers, request.bodyUsed ? "consumed" : request.body);
    return new Response(text, { status, headers: plainText() });
  };

  /** Runs the handler if the message is new, in a transaction of yours. If it fails, its work and marker are undone. */
  apply(tx: TransactionOf<Db>, message: Message): Promise<InboxAnswer> {
    return inSavepoint(tx as Transaction, () => this.#applyIn(tx as Transaction, message));
  }

  async #reply(headers: RequestHeaders, body: RequestBody | "consumed"): Promise<[number, string]> {
    try {
      if (body === "consumed") {
        throw new TypeError("the body has been read; put this route before any body parser, such as express.json()");
      }
      const message = await this.#verifier.verify(headers, body);
      return [200, await transact(this.#options.database, (tx) => this.#applyIn(tx, message))];
    } catch (error) {
      if (error instanceof Rejected) return [error.status, error.message];
      const { onError = console.error } = this.#options;
      onError(error);
      // The relay records the reply, and the error's text could quote the payload.
      return [500, "the receiver failed; see its log"];
    }
  }

  async #applyIn(tx: Transaction, message: Message): Promise<InboxAnswer> {
    const { consumer, schema, inOrder } = this.#options;
    const [answer] = await call(tx, schema, "inbox_accept", {
      consumer: ["text", consumer],
      message_id: ["text", message.id],
      created_at: ["timestamptz", message.createdAt],
      ordering_key: ["text", inOrder?.(message)],
      sequence: ["bigint", message.sequence],
      tenant: ["text", message.tenant],
    });
    if (answer === "new") checkDone(await this.#handler(tx as TransactionOf<Db>, message));
    return answer as InboxAnswer;
  }
}

function bodyOf(request: NodeRequest): RequestBody | "consumed" {
  // express.raw() leaves the bytes here.
  if (request.body instanceof Uint8Array) return request.body;
  return request.readableDidRead ? "consumed" : request;
}
