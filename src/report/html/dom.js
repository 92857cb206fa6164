// DOM helpers. Strings always become text nodes, so that text from a dump is never parsed as markup.

/** @typedef {Node | string | false} Child  `false` and "" are skipped */

/** Matches a shape, a number, or a list such as "ranks 0-3", but not a number inside a name. */
const NUMBER_PATTERN = /(\[[\d, :]+\]|(?<![\w.-])(?:ranks? |replicas? )?-?\d+(?:(?:e[-+]?|[-.,])\d+)*(?!\w))/;
const MAX_UNWRAPPED_LENGTH = 28;

/** @param {string} id */
export function getElement(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * @template {HTMLElement} T
 * @param {T} parent
 * @param {Child[]} children  replace the current children
 */
export function setChildren(parent, ...children) {
  parent.replaceChildren(.../** @type {(Node | string)[]} */ (children.filter(Boolean)));
  return parent;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tagName
 * @param {string} classes
 * @param {Child[]} children
 */
export function createElement(tagName, classes, ...children) {
  const element = document.createElement(tagName);
  if (classes) element.className = classes;
  return setChildren(element, ...children);
}

/**
 * Allows line breaks after the dots of a long name, except before a number.
 * @param {string} name
 */
export function addLineBreaks(name) {
  return name.split(/(?<=\.)(?!\d)/).flatMap((part) => [part, createElement("wbr", "")]);
}

/**
 * Prevents line breaks inside numbers, shapes and rank lists. A long list may break after its commas.
 * @param {Child[]} children
 * @returns {Child[]}
 */
export function preventNumberWrapping(...children) {
  /** @param {string} text @returns {Child[]} */
  const wrapNumber = (text) =>
    text.length <= MAX_UNWRAPPED_LENGTH
      ? [createElement("span", "nowrap", text)]
      : text.split(/(?<=,)/).flatMap((item) => [createElement("span", "nowrap", item), createElement("wbr", "")]);
  return children.flatMap((child) =>
    typeof child === "string"
      ? child.split(NUMBER_PATTERN).flatMap((part, i) => (i % 2 ? wrapNumber(part) : [part]))
      : [child],
  );
}

/**
 * Creates an element for running text, whose numbers do not wrap.
 * @param {keyof HTMLElementTagNameMap} tagName
 * @param {string} classes
 * @param {Child[]} children
 */
export function createText(tagName, classes, ...children) {
  return createElement(tagName, classes, ...preventNumberWrapping(...children));
}

/** @param {string} label @param {() => void} action */
export function createButton(label, action) {
  return Object.assign(createElement("button", "", label), { onclick: action });
}

/** @param {[Child, ...Child[]][]} rows  pairs of a label and a value; rows without a value are skipped */
export function createDefinitionList(rows) {
  const nonEmptyRows = rows.filter(([, value]) => value);
  return createElement(
    "dl",
    "",
    ...nonEmptyRows.flatMap(([label, ...value]) => [createElement("dt", "", label), createText("dd", "", ...value)]),
  );
}

/** @param {HTMLElement} source  is selected for manual copying if the browser denies clipboard access */
export function createCopyButton(source) {
  const button = createButton("Copy", async () => {
    try {
      await navigator.clipboard.writeText(String(source.textContent));
      setChildren(button, "Copied");
    } catch {
      /** @type {Selection} */ (getSelection()).selectAllChildren(source);
      setChildren(button, "Press Ctrl+C");
    }
  });
  return button;
}
