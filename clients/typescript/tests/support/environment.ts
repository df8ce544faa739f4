import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { createServer, type RequestListener } from "node:http";
import type { AddressInfo } from "node:net";
import { resolve } from "node:path";
import type { TestContext } from "node:test";

import pg from "pg";

export const CHECKOUT = resolve(import.meta.dirname, "../../../../..");

export const newSecret = () => `whsec_${randomBytes(32).toString("base64")}`;

export function required(name: string): string {
  const value = process.env[name];
  if (!value) throw new Error(`set ${name}; see the package's README`);
  return value;
}

/** Runs SQL on a connection of its own, so it sees only what has committed. Returns the first column. */
export async function column(url: string, text: string): Promise<unknown[]> {
  const client = new pg.Client(url);
  await client.connect();
  try {
    const results = [await client.query({ text, rowMode: "array" })].flat();
    return results.at(-1)!.rows.map(([value]) => value);
  } finally {
    await client.end();
  }
}

const server = required("DATABASE_URL");

/** Copies a database, which is quicker than installing the schema again, and returns the copy's URL. */
export async function copyDatabase(template: string): Promise<string> {
  const name = `test_${randomBytes(6).toString("hex")}`;
  await column(server, `create database ${name} template ${new URL(template).pathname.slice(1)}`);
  return new URL(name, server).href;
}

/** Makes a database, runs `sql` in it and returns its URL. */
export async function newDatabase(sql = ""): Promise<string> {
  const url = await copyDatabase(new URL("template1", server).href);
  await column(url, sql);
  return url;
}

/** Serves on loopback until the test ends, and returns the URL. */
export async function serve(t: TestContext, listener: RequestListener): Promise<string> {
  const http = createServer(listener).listen(0, "127.0.0.1");
  t.after(() => http.close().closeAllConnections());
  await once(http, "listening");
  return `http://127.0.0.1:${(http.address() as AddressInfo).port}`;
}
