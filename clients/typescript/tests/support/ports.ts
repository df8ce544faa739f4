import { randomInt } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:net";

/** A port below those that the kernel hands out, so that no connection takes it while its server restarts. */
export async function freePort(): Promise<number> {
  for (;;) {
    const port = randomInt(10_000, 32_000);
    const server = createServer().listen(port, "127.0.0.1");
    if (await once(server, "listening").catch(() => null)) return once(server.close(), "close").then(() => port);
  }
}
