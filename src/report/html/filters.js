// Node predicates for the toolbar's filters and for the counts in the summary.
import { SIDES } from "./data.js";
/** @import { Report } from "./data.js" */
/** @import { SlotPredicate } from "./slot_selection.js" */
/** @import { WorkItem } from "./work_item.js" */

/**
 * @typedef {{id: string, name: string, accepts: (workItem: WorkItem, node: number) => boolean,
 *   acceptsSlot?: SlotPredicate}} NodeGroup
 * @typedef {NodeGroup & {grade: string}} Filter
 */

/** @type {Record<string, string>} by coverage category */
const SLOT_PREFIXES = { weights: "parameters.", outputs: "output" };

/** @type {Filter[]} in the order of WorkItemEntry.counts */
export const FILTERS = [
  { id: "origin", name: "Origins", grade: "origin", accepts: (workItem, node) => workItem.getGrade(node) === "origin" },
  { id: "error", name: "Errors", grade: "error", accepts: createStatusGroup("error").accepts },
  { id: "warning", name: "Warnings", grade: "warning", accepts: createStatusGroup("warning").accepts },
  { id: "unmatched", name: "Unmatched", grade: "unmatched", accepts: createStatusGroup("unmatched").accepts },
  {
    id: "overflow",
    name: "Overflow",
    grade: "overflow",
    accepts: (workItem, node) => SIDES.some((side) => workItem.getOverflowLevel(node, side)),
  },
  { id: "unjudged", name: "Unjudged", grade: "unjudged", accepts: createStatusGroup("unjudged").accepts },
  { id: "guessed", name: "Guessed", grade: "guessed", accepts: (workItem, node) => workItem.isGuessed(node) },
];

/** @param {string} name */
export function getFilter(name) {
  return /** @type {Filter} */ (FILTERS.find((filter) => filter.name === name));
}

/** @param {string} status @returns {NodeGroup} */
export function createStatusGroup(status) {
  return { id: status, name: `Status: ${status}`, accepts: (workItem, node) => workItem.getStatus(node) === status };
}

/** @param {Report} report @param {string} reason @returns {NodeGroup} */
export function createUnjudgedGroup({ names }, reason) {
  const code = names.reason.indexOf(reason);
  return {
    id: `unjudged:${reason}`,
    name: `Unjudged: ${names.reason_text[code]}`,
    accepts: (workItem, node) => workItem.nodes.reason[node] === code && workItem.getStatus(node) === "unjudged",
  };
}

/**
 * @param {Report} report @param {string} absence  or "" for nodes without a reason
 * @returns {NodeGroup}
 */
export function createUnmatchedGroup({ names }, absence) {
  const code = names.absence.indexOf(absence);
  return {
    id: `unmatched:${absence}`,
    name: `Unmatched: ${names.absence_text[code] || "no recorded values"}`,
    accepts: (workItem, node) =>
      workItem.nodes.absence[node] === code && (code > 0 || workItem.getStatus(node) === "unmatched"),
  };
}

/** @param {Report} report @param {string} reason @returns {NodeGroup} */
export function createSuppressionGroup({ names }, reason) {
  const code = names.reason.indexOf(reason),
    wordsPerNode = Math.ceil(names.reason.length / 32);
  return {
    id: `suppressed:${reason}`,
    name: `Suppressed: ${names.reason_text[code]}`,
    accepts: (workItem, node) =>
      (workItem.nodes.slot_reasons[node * wordsPerNode + (code >> 5)] & (1 << (code & 31))) !== 0,
    acceptsSlot: (slot) => slot.reason === reason,
  };
}

/**
 * @param {Report} report
 * @param {"judged" | "not_judged"} column
 * @param {string} category  one of the index's `names.counted`
 * @param {string} name
 * @returns {NodeGroup}
 */
export function createCoverageGroup({ names }, column, category, name) {
  const bit = 1 << names.counted.indexOf(category);
  return {
    id: `${column}:${category}`,
    name,
    accepts: (workItem, node) => (workItem.nodes[column][node] & bit) !== 0,
    acceptsSlot: (slot) =>
      slot.status.startsWith("un") === (column === "not_judged") && slot.name.startsWith(SLOT_PREFIXES[category] || ""),
  };
}
