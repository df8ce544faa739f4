// Refuses the mistakes that plain JavaScript would let pass in silence.

/** The built-in kind of a value, like `Map`. That of a plain object or an instance of the user's class is `Object`. */
export const kindOf = (value: unknown): string => Object.prototype.toString.call(value).slice("[object ".length, -1);

const simplified = (name: string) => name.replaceAll("_", "").toLowerCase();

/** Throws if there is an option that is not among the `known`. */
export function checkOptions<Options extends object>(options: Options, known: readonly (keyof Options & string)[]): void {
  if (kindOf(options) !== "Object") throw new TypeError(`expected an object with any of ${known.join(", ")}; got ${kindOf(options)}`);
  for (const name of Object.keys(options)) {
    if ((known as readonly string[]).includes(name)) continue;
    const meant = known.find((one) => simplified(one) === simplified(name));
    throw new TypeError(`unknown option ${JSON.stringify(name)}: ${meant ? `write ${meant}` : `the options are ${known.join(", ")}`}`);
  }
}

/** Like `JSON.stringify`, but throws for a value whose contents that would drop, such as a Promise or a Map. */
export function toJson(what: string, value: unknown): string {
  const refuse = (kind: string) =>
    new TypeError(`${what} has a value of type ${kind}, which JSON cannot hold: ${kind === "Promise" ? "await it" : "use an array or a plain object"}`);
  // A library's query is a promise too, though it looks like a plain object.
  if (typeof (value as Partial<PromiseLike<unknown>> | null | undefined)?.then === "function") throw refuse("Promise");
  const json = JSON.stringify(value) as string | undefined;
  // A replacer is slow, so it runs only if something may have been dropped.
  if (!json?.includes("{}")) return json as string;
  return JSON.stringify(value, (_, part: unknown) => {
    if (typeof part !== "object" || Array.isArray(part) || kindOf(part) === "Object" || JSON.stringify(part) !== "{}") return part;
    throw refuse(kindOf(part));
  });
}

/** Throws if a handler's result shows that it has not done its work. Returning an error means the same as throwing it. */
export function checkDone(result: unknown): void {
  if (result instanceof Error) throw result;
  if (typeof result === "function" && result.prototype instanceof Error) {
    throw new TypeError(`the handler returned the class ${result.name}: throw an instance`);
  }
  if (typeof result === "object" && /^(Async)?Generator$/.test(kindOf(result))) {
    throw new TypeError("the handler returned a generator, which nothing runs: make it a function with no *");
  }
}
