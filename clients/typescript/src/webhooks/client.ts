import type { Time } from "../call.js";
import { checkOptions } from "../checks.js";
import { RELAY_OPTIONS, type RelayOptions, Relays } from "../relays.js";
import { duration } from "../worker/outcomes.js";
import type * as api from "./types.js";

/** A relay gives up on a request after 30 s. */
const TIMEOUT_MS = 35_000;

export interface WebhooksOptions extends RelayOptions {
  /** A queue that has `webhooks`. */
  queue: string;
}

/** A client for one webhooks queue. A call that has reached a relay is never sent to another. */
export class Webhooks {
  readonly #relays: Relays;
  readonly #path: string;

  constructor(options: WebhooksOptions) {
    checkOptions(options, ["queue", ...RELAY_OPTIONS]);
    this.#relays = new Relays(options, "SENDOFF_WEBHOOKS_TOKEN");
    this.#path = `queues/${segment("queue", options.queue)}`;
  }

  /** The calls for one customer, which reach no other whatever ids they are given. */
  tenant(tenant: string): TenantWebhooks {
    return new TenantWebhooks(this.#relays, `${this.#path}/tenants/${segment("tenant", tenant)}`);
  }
}

/** One tenant's endpoints, deliveries and portal links. */
class TenantWebhooks {
  readonly #relays: Relays;
  readonly #path: string;

  constructor(relays: Relays, path: string) {
    this.#relays = relays;
    this.#path = path;
  }

  /** Adds an endpoint, which gets each message that is enqueued after this resolves. */
  async create(url: string, fields: api.NewEndpoint = {}): Promise<api.CreatedEndpoint> {
    return this.#call("POST", "endpoints", { ...fields, url });
  }

  /** All of the tenant's endpoints, oldest first. */
  async endpoints(): Promise<api.Endpoint[]> {
    return (await this.#call<{ items: api.Endpoint[] }>("GET", "endpoints")).items;
  }

  async endpoint(id: string): Promise<api.Endpoint> {
    return this.#call("GET", endpointPath(id));
  }

  /** Changes, disables or enables an endpoint. */
  async update(id: string, change: api.EndpointChange): Promise<api.Endpoint> {
    return this.#call("PATCH", endpointPath(id), change);
  }

  /** Deletes an endpoint, and drops its undelivered messages. */
  async delete(id: string): Promise<void> {
    await this.#call("DELETE", endpointPath(id));
  }

  async secret(id: string): Promise<string> {
    return (await this.#call<{ secret: string }>("GET", `${endpointPath(id)}/secret`)).secret;
  }

  /** Makes a new secret. The old one signs beside it for a day. */
  async rotate(id: string): Promise<api.CreatedEndpoint> {
    return this.#call("POST", `${endpointPath(id)}/rotate`);
  }

  /** Sends a test event, and waits for the endpoint's answer. */
  async test(id: string, topic?: string): Promise<api.TestResult> {
    return this.#call("POST", `${endpointPath(id)}/test`, { topic });
  }

  /** Sends what the endpoint has missed since a time, and brings its retries forward. */
  async recover(id: string, since: Time): Promise<api.Recovery> {
    return this.#call("POST", `${endpointPath(id)}/recover`, { since });
  }

  async deliveries(id: string, filter: api.DeliveryFilter = {}): Promise<api.DeliveryPage> {
    checkOptions(filter, ["state", "after", "limit"]);
    const query = new URLSearchParams(given(filter) as Record<string, string>);
    return this.#call("GET", `${endpointPath(id)}/deliveries?${query.toString()}`);
  }

  async delivery(id: string, delivery: string): Promise<api.DeliveryDetail> {
    return this.#call("GET", deliveryPath(id, delivery));
  }

  /** Sends one delivery again, if it is missed, retrying or delivered. */
  async retry(id: string, delivery: string): Promise<void> {
    await this.#call("POST", `${deliveryPath(id, delivery)}/retry`);
  }

  /** Makes a link that lasts an hour by default, and at most a day. */
  async createPortalLink(expiresInSeconds?: number): Promise<api.PortalLink> {
    return this.#call("POST", "portal", expiresInSeconds === undefined ? {} : { expires_in: duration(expiresInSeconds) });
  }

  /** Revokes one link or, with no id, all of the tenant's. Returns how many. */
  async revokePortalLinks(id?: string): Promise<number> {
    const path = id === undefined ? "portal" : `portal/${segment("id", id)}`;
    return (await this.#call<{ revoked: number }>("DELETE", path)).revoked;
  }

  async #call<Answer>(method: string, path: string, fields?: object): Promise<Answer> {
    return read(await this.#relays.once(method, `${this.#path}/${path}`, fields && given(fields), TIMEOUT_MS)) as Answer;
  }
}
export type { TenantWebhooks };

const endpointPath = (id: string) => `endpoints/${segment("id", id)}`;
const deliveryPath = (id: string, delivery: string) => `${endpointPath(id)}/deliveries/${segment("delivery", delivery)}`;

function segment(name: string, text: unknown): string {
  // No escape keeps a URL's parser from reading these as another path.
  if (typeof text !== "string" || /^\.{0,2}$/.test(text)) throw new TypeError(`${name} must be text, and not "", "." or ".."`);
  return encodeURIComponent(text);
}

const given = (fields: object): object =>
  Object.fromEntries(Object.entries(fields).filter(([, value]) => value !== undefined && value !== null));

const camelCase = (name: string) => name.replace(/_(.)/g, (_, letter: string) => letter.toUpperCase());

/** Renames an answer's fields, and decodes its bodies. The names of headers stay as they are. */
function read(value: unknown, name?: string): unknown {
  if (name === "body") return Buffer.from(value as string, "base64");
  if (name === "headers" || value === null || typeof value !== "object") return value;
  if (Array.isArray(value)) return value.map((item) => read(item));
  return Object.fromEntries(Object.entries(value).map(([key, field]) => [camelCase(key), read(field, key)]));
}
