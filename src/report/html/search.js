// Matches search terms against the names, slots, source lines and rows of nodes.
import { getWeightName } from "./slot_selection.js";
/** @import { WorkItem } from "./work_item.js" */

/** @typedef {{text: string, pattern: RegExp}} SearchTerm  `text` is in lower case */

/**
 * Numbers match as whole numbers: `layers.3` does not match `layers.30`.
 * @param {string} text
 * @returns {SearchTerm[]}
 */
export function parseSearch(text) {
  const terms = text.split(/[\s*]+/).filter(Boolean);
  return terms.map((term) => {
    const literal = term.replace(/[\\^$.+?()[\]{}|]/g, "\\$&");
    const pattern = new RegExp(
      `${/^\d/.test(term) ? "(?<!\\d)" : ""}${literal}${/\d$/.test(term) ? "(?!\\d)" : ""}`,
      "i",
    );
    return { text: term.toLowerCase(), pattern };
  });
}

/**
 * True if `term` is the last components of the slot's name, or of its weight's full name, and is not only a number.
 * @param {SearchTerm} term @param {string} module @param {string} slotName
 */
export function matchesSlotName({ text }, module, slotName) {
  const names = [slotName, getWeightName(module, slotName)];
  return /\D/.test(text) && names.some((name) => `.${name.toLowerCase()}`.endsWith(`.${text}`));
}

/**
 * True if every term matches the node or its module path, and at least one matches the node. The name that a rank
 * recorded has stage-local layer numbers, so it matches only from its start, as when it is pasted from a dump.
 * @param {WorkItem} workItem
 * @param {number} node
 * @param {SearchTerm[]} terms
 */
export function matchesSearch(workItem, node, terms) {
  const names = `${workItem.getName(node, "target")} ${workItem.getName(node, "golden")}`,
    recorded = workItem.getRecordedName(node),
    path = workItem.getText(node, "module"),
    slotNames = workItem.getText(node, "slot_names").split("\n");
  const matchesNode = (/** @type {SearchTerm} */ term) =>
    term.pattern.test(names) ||
    recorded.search(term.pattern) === 0 ||
    term.text === `#${workItem.entry.first_row + node}` ||
    (/\.py|:\d/.test(term.text) && term.pattern.test(workItem.getText(node, "source"))) ||
    slotNames.some((name) => matchesSlotName(term, path, name));
  return terms.some(matchesNode) && terms.every((term) => matchesNode(term) || term.pattern.test(path));
}
