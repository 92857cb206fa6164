import js from "@eslint/js";
import { defineConfig, globalIgnores } from "eslint/config";
import globals from "globals";

export default defineConfig(globalIgnores(["build*/"]), {
  files: ["src/report/html/*.js", "mpi_tests/browser/unit/*.js"],
  extends: [js.configs.recommended],
  languageOptions: { globals: globals.browser },
  rules: {
    eqeqeq: "error",
    "no-eval": "error",
    // Text from a dump must never be parsed as markup.
    "no-restricted-properties": [
      "error",
      { property: "innerHTML" },
      { property: "outerHTML" },
      { property: "insertAdjacentHTML" },
    ],
    "no-restricted-syntax": [
      "error",
      {
        selector: "ImportNamespaceSpecifier, ExportDefaultDeclaration, ImportExpression",
        message: "html_page.cpp concatenates the modules without their imports, so use only static, named imports.",
      },
    ],
    "no-shadow": "error",
    "no-var": "error",
    "prefer-const": "error",
  },
});
