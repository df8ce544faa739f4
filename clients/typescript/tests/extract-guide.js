// Saves each example of the guide under the name that follows its "ts", for tsc and guide.test.ts.

import { mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";

for (const folder of ["build", "guide"]) rmSync(folder, { recursive: true, force: true });
mkdirSync("guide");
for (const [, name, code] of readFileSync("../../../docs/typescript.md", "utf8").matchAll(/^```ts(.*)\n([^]*?)^```/gm)) {
  if (!name) throw new Error(`this example needs a file name:\n${code}`);
  writeFileSync(`guide/${name.trim()}`, code);
}
// The examples leave this module to the reader.
writeFileSync("guide/encode.ts", 'export { encode } from "../support/encode.js";');
