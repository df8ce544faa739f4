import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { test } from "node:test";

import { getRequestListener } from "@hono/node-server";
import express from "express";
import postgres from "postgres";
import { enqueueMany, Receiver, type Message } from "sendoff";

import { copyDatabase, newDatabase, newSecret, required, serve } from "./support/environment.js";

const JSON_TEXT = '{"a": ",\\"data\\":", "data": 12345678901234567890}';
const COMMON = { topic: "café", orderingKey: " k\n", tenant: "tëam", metadata: { user_Id: "☃", ok: "" }, payloadVersion: 2 };
const MESSAGES = [
  { ...COMMON, id: "json é%", payload: Buffer.from(JSON_TEXT), contentType: "application/json" },
  { ...COMMON, id: "null", payload: Buffer.from("null"), contentType: "application/json" },
  { ...COMMON, id: "largest", payload: Buffer.alloc(1 << 20, 255), contentType: "image/png" },
];

const template = await newDatabase();
execFileSync(required("SENDOFF_BIN"), ["migrate"], { env: { DATABASE_URL: template, SENDOFF_LOG: "error" } });

for (const server of ["Express", "Fetch"]) {
  for (const format of ["raw", "envelope", "cloudevents"]) {
    test(`a relay delivers ${format} to ${server} in order, and retries a failure`, async (t) => {
      const [url, secret, folder] = [await copyDatabase(template), newSecret(), mkdtempSync(`${tmpdir()}/sendoff-`)];
      const place = { cwd: folder, env: { DATABASE_URL: url, SECRET: secret, SENDOFF_LOG: "error" } };
      const database = postgres(url);

      const received: Message[] = [];
      let finish = () => {};
      const finished = new Promise<void>((resolve) => (finish = resolve));
      const routes = new Receiver({ database, secret, consumer: "tests", onError() {} }, (_, message) => {
        if (received.push(message) === 1) throw new Error("not yet");
        if (received.length > MESSAGES.length) finish();
      });
      const listener = server === "Express" ? express().post("/", routes.node) : getRequestListener(routes.fetch);
      const http = `url = "${await serve(t, listener)}", format = "${format}", secret = { env = "SECRET" }`;
      writeFileSync(`${folder}/sendoff.toml`, `[queues.all]\ntopics = ["café"]\nhttp = { ${http} }\n`);
      await database.begin((tx) => enqueueMany(tx, MESSAGES));

      const relay = spawn(required("SENDOFF_BIN"), ["serve"], { ...place, stdio: ["ignore", "ignore", "inherit"] });
      const exited = once(relay, "exit");
      await Promise.race([finished, exited]);
      relay.kill();
      await exited;
      await database.end();
      rmSync(folder, { recursive: true });

      assert.deepEqual(received.map((one) => one.attempt), [1, 2, 1, 1]);
      for (const [at, message] of received.slice(1).entries()) assert.deepEqual(message, { ...message, ...MESSAGES[at] });
    });
  }
}
