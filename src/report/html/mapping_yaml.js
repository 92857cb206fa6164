// Formats module pairs as YAML for --layer-mapping.
/** @import { WorkItem } from "./work_item.js" */

/**
 * @typedef {{owner: string, from: string, to: string}} Rename  applies to every module of the class `owner`
 * @typedef {{target: string, golden: string, renames: Rename[]}} Pair  module paths, valid in every micro-step
 */

/** @param {string} text */
function formatYamlScalar(text) {
  const isPlain = /^[A-Za-z_][\w.]*$/.test(text) && !/^(null|true|false|yes|no|on|off)$/i.test(text);
  return isPlain ? text : JSON.stringify(text);
}

/**
 * Returns the enclosing modules of `node` that both runs have, innermost first.
 * @param {WorkItem} workItem
 * @param {number} node
 */
export function getPairedAncestors(workItem, node) {
  return workItem
    .getAncestors(node, workItem.getPrimarySide(node))
    .filter(
      (ancestor) =>
        workItem.getKind(ancestor) === "module" &&
        workItem.hasSide(ancestor, "target") &&
        workItem.hasSide(ancestor, "golden"),
    );
}

/**
 * Creates a pair with the renames that map the target's path to the golden run's. The enclosing modules are
 * renamed too, because they may have been paired only by their weights.
 * @param {WorkItem} workItem @param {number} targetNode @param {number} goldenNode
 * @returns {Pair}
 */
export function createPair(workItem, targetNode, goldenNode) {
  const target = workItem.getModulePath(targetNode, "target"),
    golden = workItem.getModulePath(goldenNode, "golden");
  let [from, to] = [target, golden];
  const renames = [];
  for (const ancestor of getPairedAncestors(workItem, targetNode)) {
    const [targetPath, goldenPath] = [
      workItem.getModulePath(ancestor, "target"),
      workItem.getModulePath(ancestor, "golden"),
    ];
    if (!from.startsWith(`${targetPath}.`) || !to.startsWith(`${goldenPath}.`)) continue;
    const owner = workItem.parseModuleName(ancestor, "target").type;
    renames.unshift({ owner, from: from.slice(targetPath.length + 1), to: to.slice(goldenPath.length + 1) });
    [from, to] = [targetPath, goldenPath];
  }
  return { target, golden, renames: [{ owner: "TopLayer", from, to }, ...renames] };
}

/**
 * True if the pairs map one name to two different names within the same module class.
 * @param {Pair} a
 * @param {Pair} b
 */
export function areConflicting(a, b) {
  return a.renames.some((targetPath) =>
    b.renames.some(
      (goldenPath) =>
        targetPath.owner === goldenPath.owner &&
        (targetPath.from === goldenPath.from) !== (targetPath.to === goldenPath.to),
    ),
  );
}

/**
 * @param {Pair[]} classPairs  apply to every module of a class
 * @param {Pair[]} pathPairs  apply only to their exact paths
 */
export function formatMapping(classPairs, pathPairs) {
  const renames = [
    ...classPairs.flatMap((pair) => pair.renames).filter(({ from, to }) => from !== to),
    ...pathPairs.map(({ target, golden }) => ({ owner: "TopLayer", from: target, to: golden })),
  ];
  /** @type {Map<string, Map<string, string>>} */
  const owners = new Map();
  for (const { owner, from, to } of renames) owners.set(owner, (owners.get(owner) || new Map()).set(from, to));
  let text = "";
  for (const [owner, names] of owners) {
    text += `${formatYamlScalar(owner)}:\n`;
    for (const [from, to] of names) text += `  ${formatYamlScalar(from)}: ${formatYamlScalar(to)}\n`;
  }
  return text;
}
