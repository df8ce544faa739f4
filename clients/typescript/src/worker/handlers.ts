import type { Job } from "./job.js";
import { Retry } from "./outcomes.js";

/** Does a job. Returning means that it is delivered. To choose another outcome, throw an `Outcome`. */
export type JobHandler = (job: Job) => unknown;

/** A handler for each topic or pattern. In a pattern, `*` matches any run of characters. */
export type Handlers = Readonly<Record<string, JobHandler>>;

/** Gives a job to its topic's own handler, or else to the pattern with the most bytes besides `*`, and of those the first. */
export function route(handlers: Handlers): JobHandler {
  const exact = new Map(Object.entries(handlers));
  if (exact.size === 0 || [...exact.values()].some((handler) => typeof handler !== "function")) {
    throw new TypeError('give a function for each topic, like { "mail.*": async (job) => { ... } }');
  }
  const patterns = [...exact]
    .filter(([topic]) => topic.includes("*"))
    .map(([topic, handler]) => ({ handler, matcher: toRegExp(topic), weight: Buffer.byteLength(topic.replaceAll("*", "")) }))
    .sort((a, b) => b.weight - a.weight);
  return (job) => {
    const handler = exact.get(job.topic) ?? patterns.find(({ matcher }) => matcher.test(job.topic))?.handler;
    // During a deploy, a newer worker may have one.
    if (!handler) throw new Retry(`the worker has no handler for the topic ${job.topic}`);
    return handler(job);
  };
}

function toRegExp(pattern: string): RegExp {
  const literals = pattern.split(/\*+/).map((text) => text.replace(/[^\w\s]/g, "\\$&"));
  return new RegExp(`^${literals.join(".*")}$`, "s");
}
