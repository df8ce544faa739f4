// Saves each example of the guide under the name that follows its "ts", and the README's, for tsc and guide.test.ts.

import { mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";

for (const folder of ["build", "guide"]) rmSync(folder, { recursive: true, force: true });
mkdirSync("guide");
const examples = (page) => readFileSync(`../../../${page}`, "utf8").matchAll(/^```ts(.*)\n([^]*?)^```/gm);
for (const [, name, code] of examples("docs/typescript.md")) {
  if (!name) throw new Error(`this example needs a file name:\n${code}`);
  writeFileSync(`guide/${name.trim()}`, code);
}
writeFileSync("guide/readme.ts", Array.from(examples("README.md"), ([, , code]) => code).join(""));
// The examples leave this module to the reader.
writeFileSync("guide/encode.ts", 'export { encode } from "../support/encode.js";');
