import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";

import { Verifier } from "sendoff";
import { signedRequest } from "sendoff/testing";

import { CHECKOUT, newSecret } from "./support/environment.js";
import { newMessage } from "./support/message.js";

const { messages, requests } = JSON.parse(readFileSync(`${CHECKOUT}/clients/vectors.json`, "utf8"));
assert.ok(requests.length > 0);

for (const { name, message, format, secrets, headers, body_base64 } of requests) {
  test(`the vector "${name}" is read, and refused after any change`, async (t) => {
    const sent = Number(headers["webhook-timestamp"]) * 1000;
    t.mock.timers.enable({ apis: ["Date"], now: sent });
    const [body, expected] = [Buffer.from(body_base64, "base64"), messages[message]];
    for (const secret of secrets) {
      const found = await new Verifier({ secret: [newSecret(), secret] }).verify(headers, body);
      assert.deepEqual(found, {
        id: expected.id,
        topic: expected.topic,
        payload: Buffer.from(expected.payload_base64, "base64"),
        contentType: expected.content_type,
        payloadVersion: expected.payload_version,
        metadata: expected.metadata,
        orderingKey: expected.ordering_key,
        tenant: expected.tenant,
        createdAt: expected.created_at,
        idempotencyKey: format === "envelope" ? expected.idempotency_key : null,
        availableAt: format === "envelope" ? expected.available_at : null,
        expiresAt: null,
        queue: headers["sendoff-queue"],
        attempt: Number(headers["sendoff-attempt"]),
        sequence: BigInt(headers["sendoff-sequence"]),
        claim: null,
        json: found.json,
      });
    }

    const verifier = new Verifier({ secret: secrets });
    const refused = { name: "Rejected", status: 401 };
    await assert.rejects(new Verifier({ secret: newSecret() }).verify(headers, body), refused);
    await assert.rejects(verifier.verify(headers, Buffer.concat([body, Buffer.from(" ")])), refused);
    await assert.rejects(verifier.verify({ ...headers, "sendoff-meta-added": "1" }, body), refused);
    for (const signed of Object.keys(headers).filter((one) => /^(sendoff|webhook)-/.test(one) && !/-meta-/.test(one))) {
      await assert.rejects(verifier.verify({ ...headers, [signed]: headers[signed].replaceAll(/\w/g, "1$&") }, body), refused);
      await assert.rejects(verifier.verify({ ...headers, [signed]: undefined }, body), refused);
    }
    for (const direction of [-1, 1]) {
      t.mock.timers.setTime(sent + direction * 300_000);
      assert.equal((await verifier.verify(headers, body)).id, expected.id);
      t.mock.timers.setTime(sent + direction * 301_000);
      await assert.rejects(verifier.verify(headers, body), refused);
    }
  });
}

test("an envelope has its expiry", async () => {
  const [secret, expiresAt] = [newSecret(), "2100-01-01T00:00:00.000001Z"];
  const { headers, body } = signedRequest(newMessage({ expiresAt }), secret);
  assert.equal((await new Verifier({ secret }).verify(headers, body)).expiresAt, expiresAt);
});
