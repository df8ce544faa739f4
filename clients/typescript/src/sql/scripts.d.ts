// build.js writes this module.

/** Installs the newest version. `{schema}` stands for the schema's quoted name. */
export const INSTALL: string;
/** The script that leads to each version, from version 2. */
export const UPGRADES: readonly string[];
