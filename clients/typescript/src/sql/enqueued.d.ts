// build.js writes this module.

/** Selects each message that this transaction has written, as JSON. If $1 is true, it adds committed ones. */
export const ENQUEUED: string;
