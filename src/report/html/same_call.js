// Finds the same call in another step, replica or micro-step, where its call counter and its row differ.
/** @import { WorkItem } from "./work_item.js" */

/**
 * Returns the nodes of `workItem` with the same name, module and direction as `node`, in order.
 * @param {WorkItem} workItem  is searched
 * @param {WorkItem} source
 * @param {number} node  of `source`
 */
function findSameNamedCalls(workItem, source, node) {
  const side = source.getPrimarySide(node);
  return workItem.findNodes(
    (other) =>
      workItem.tables[side].name[other] === source.tables[side].name[node] &&
      workItem.nodes.module[other] === source.nodes.module[node] &&
      workItem.nodes.direction[other] === source.nodes.direction[node],
  );
}

/**
 * Returns the same call in `workItem`, otherwise the innermost enclosing module that it has, otherwise -1.
 * @param {WorkItem} source
 * @param {number} node  of `source`
 * @param {WorkItem} workItem
 */
export function findSameCall(source, node, workItem) {
  for (const candidate of [
    node,
    ...source.getAncestors(node).filter((ancestor) => source.getKind(ancestor) !== "collection"),
  ]) {
    const calls = findSameNamedCalls(workItem, source, candidate);
    if (calls.length > 0)
      return calls[Math.min(findSameNamedCalls(source, source, candidate).indexOf(candidate), calls.length - 1)];
  }
  return -1;
}
