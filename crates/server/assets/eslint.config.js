import css from "@eslint/css";
import js from "@eslint/js";
import globals from "globals";

export default [
  { ...js.configs.recommended, files: ["*.js"], languageOptions: { globals: globals.browser } },
  { files: ["shared.js", "console.js", "portal.js"], languageOptions: { sourceType: "script" } },
  {
    files: ["*.css"],
    language: "css/css",
    plugins: { css },
    rules: {
      ...css.configs.recommended.rules,
      // The files are served as one, and base.css has the variables.
      "css/no-invalid-properties": ["error", { allowUnknownVariables: true }],
      "css/use-baseline": ["error", { available: 2024, allowProperties: ["accent-color", "user-select"] }],
    },
  },
];
