// Finds the origin that explains an error. The result stores no edges, so this goes by the tree and the order.
import { getOriginName } from "./summary.js";
/** @import { ErrorOrigin } from "./data.js" */
/** @import { WorkItem } from "./work_item.js" */

/**
 * Returns the first origin inside `node`, otherwise the last one before it in its micro-step, otherwise the result's
 * first divergence.
 * @param {WorkItem} workItem @param {number} node
 * @returns {{row: number, name: string, relation: string} | undefined}
 */
export function findOrigin(workItem, node) {
  const origins = workItem.findNodes((other) => workItem.getGrade(other) === "origin");
  const inner = origins.find((other) => other > node && other < workItem.subtreeEnds[node]);
  const origin = inner ?? origins.findLast((other) => other < node);
  if (origin !== undefined) {
    return {
      row: workItem.entry.first_row + origin,
      name: workItem.getText(origin, "module") || workItem.getName(origin),
      relation: origin === inner ? "inside this module" : "the last origin before this call",
    };
  }
  const [first] = workItem.report.summary.origins;
  return first && { row: first.row, name: getOriginName(first), relation: "the first divergence" };
}

/**
 * Returns the origin that blames the optimizer's update of `weightName` in a step before `step`.
 * @param {ErrorOrigin[]} origins @param {string} weightName @param {number} step
 */
export function findWrongUpdate(origins, weightName, step) {
  return origins.find(
    (origin) => origin.kind === "update" && origin.step < step && origin.explanation.includes(` ${weightName} `),
  );
}
