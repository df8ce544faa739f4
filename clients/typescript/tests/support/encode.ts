import assert from "node:assert/strict";
import { setTimeout } from "node:timers/promises";

/** Stands for the slow work in the guide's examples. */
export async function encode(file: string, signal: AbortSignal): Promise<void> {
  assert.equal(file, "cat.mov");
  await setTimeout(100, null, { signal });
}
