import { createHmac, timingSafeEqual } from "node:crypto";

/** A request's headers, by their lower-case names. */
export type HeaderMap = ReadonlyMap<string, string>;

const MIN_KEY_BYTES = 24;

export function parseSecret(secret: string | undefined): Buffer {
  const base64 = /^(?:whsec_)?([A-Za-z0-9+/]+)={0,2}$/.exec(secret?.trim() ?? "")?.[1];
  const key = Buffer.from(base64 ?? "", "base64");
  if (key.length >= MIN_KEY_BYTES) return key;
  throw new TypeError(
    `the secret is not base64 of ${String(MIN_KEY_BYTES)} bytes or more, with or without "whsec_" before it; ` +
      'make one with: echo "whsec_$(openssl rand -base64 32)"',
  );
}

function sign(key: Buffer, text: string, body: Uint8Array = Buffer.of()): string {
  return `v1,${createHmac("sha256", key).update(text).update(body).digest("base64")}`;
}

/** An entry of `webhook-signature`. */
export function signBody(key: Buffer, headers: HeaderMap, body: Uint8Array): string {
  return sign(key, `${headers.get("webhook-id") ?? ""}.${headers.get("webhook-timestamp") ?? ""}.`, body);
}

/** An entry of `sendoff-signature`. */
export function signHeaders(key: Buffer, headers: HeaderMap): string {
  const covered = [...headers].filter(([name]) => /^(sendoff-(?!signature$)|webhook-(id|timestamp)$)/.test(name));
  covered.sort(([a], [b]) => (a < b ? -1 : 1));
  return sign(key, covered.map(([name, value]) => `\n${name}:${value}`).join(""));
}

/** Whether a signature header has this entry. The time that it takes tells nothing about the entry. */
export function isListed(list: string, signature: string): boolean {
  const expected = Buffer.from(signature);
  const entries = list.split(" ").map((entry) => Buffer.from(entry));
  return entries.some((entry) => entry.length === expected.length && timingSafeEqual(entry, expected));
}
