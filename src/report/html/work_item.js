// The aligned call tree of one step, replica and micro-step. A node is identified by its preorder index.
import { getDisplayedError } from "./format.js";
/** @import { Part, Report, Side, Table, WorkItemEntry } from "./data.js" */

const MODULE_NAME = /^[^.]*\.(?:(.*)\.)?([^.]*)\.(forward|backward|parameters_grad|update)(?:\.\{\})?$/s;
const API_NAME = /^(.*)\.\{\}(?:\.(forward|backward))?$/s;

export class WorkItem {
  /** @param {Report} report @param {WorkItemEntry} entry */
  static async load(report, entry) {
    return new WorkItem(report, entry, entry.part < 0 ? {} : await report.loadPart(entry.part));
  }

  /** @param {Report} report @param {WorkItemEntry} entry @param {Part} tables */
  constructor(report, entry, tables) {
    this.report = report;
    /** @type {WorkItemEntry} */
    this.entry = entry;
    this.tables = tables;
    /** @type {Table} */
    this.nodes = tables.nodes || {};
    /** @type {number} */
    this.size = entry.part < 0 ? 0 : entry.rows;
    /** For each node, the index after its last descendant. */
    this.subtreeEnds = Int32Array.from({ length: this.size }, (_, node) => node + 1);
    for (let node = this.size - 1; node >= 0; --node) {
      const parent = this.getParent(node);
      if (parent >= 0) this.subtreeEnds[parent] = Math.max(this.subtreeEnds[parent], this.subtreeEnds[node]);
    }
  }

  /** @param {(node: number) => boolean} accepts */
  findNodes(accepts) {
    const nodes = [];
    for (let node = 0; node < this.size; ++node) if (accepts(node)) nodes.push(node);
    return nodes;
  }

  /**
   * Returns the parent in the tree of `side`, or -1 for a root.
   * @param {number} node
   * @param {Side} side
   */
  getParent(node, side = "target") {
    const parent = this.nodes[side === "target" ? "parent" : "golden_parent"][node] - this.entry.first_row;
    return parent >= 0 && parent < this.size ? parent : -1;
  }

  /**
   * Returns the ancestors, innermost first.
   * @param {number} node
   * @param {Side} side
   */
  getAncestors(node, side = "target") {
    /** @type {Set<number>} */
    const nodes = new Set(); // a corrupt result may contain a cycle
    for (
      let ancestor = this.getParent(node, side);
      ancestor >= 0 && !nodes.has(ancestor);
      ancestor = this.getParent(ancestor, side)
    )
      nodes.add(ancestor);
    return [...nodes];
  }

  /** @param {number} node @param {string} column  holds indices into the report's texts */
  getText(node, column) {
    return this.report.texts[this.nodes[column][node]];
  }

  /** @param {number} node @param {Side} side @param {string} column  holds indices into the report's texts */
  getSideText(node, side, column) {
    return this.report.texts[this.tables[side][column][node]];
  }

  /** @param {number} node @param {Side} side */
  hasSide(node, side) {
    return this.tables[side].name[node] !== 0;
  }

  /**
   * Returns "target" if the target run has the node, otherwise "golden".
   * @param {number} node
   * @returns {Side}
   */
  getPrimarySide(node) {
    return this.hasSide(node, "target") ? "target" : "golden";
  }

  /** @param {number} node */
  getStatus(node) {
    return this.report.names.status[this.nodes.status[node]];
  }

  /**
   * Returns the status, with "error" refined to "origin" or "inherited".
   * @param {number} node
   */
  getGrade(node) {
    return (
      (this.getStatus(node) === "error" && this.report.names.cause[this.nodes.cause[node]]) || this.getStatus(node)
    );
  }

  /** @param {number} node */
  getError(node) {
    return getDisplayedError(this.getStatus(node), this.nodes.error[node], this.nodes.tolerance[node]);
  }

  /** @param {number} node */
  getKind(node) {
    return this.report.names.node_kind[this.nodes.kind[node]];
  }

  /** @param {number} node */
  getDirection(node) {
    return this.report.names.direction[this.nodes.direction[node]];
  }

  /**
   * Returns "forward", "backward" or "update".
   * @param {number} node
   */
  getPhase(node) {
    return this.getKind(node) === "update" ? "update" : this.getDirection(node);
  }

  /**
   * True if the node is the call of a whole layer.
   * @param {number} node
   */
  isLayer(node) {
    const { layer, module } = this.nodes;
    return this.getKind(node) === "module" && layer[node] !== 0 && layer[node] === module[node];
  }

  /**
   * True for a batched transfer that sends NaN or Inf. Its slots are not judged, because they include receive buffers.
   * @param {number} node
   */
  sendsNonFinite(node) {
    return (
      this.report.names.reason[this.nodes.reason[node]] === "ignored" &&
      this.report.sides.some((side) => this.getOverflowLevel(node, side))
    );
  }

  /**
   * Orders nodes for Next and Previous: in preorder, except that a module follows the errors that it inherits.
   * @param {number} a @param {number} b
   */
  compareCausally(a, b) {
    const getKey = (/** @type {number} */ node) =>
      this.getGrade(node) === "inherited" ? this.subtreeEnds[node] - 1 : node;
    return getKey(a) - getKey(b) || b - a;
  }

  /** @param {number} node */
  getReason(node) {
    if (this.sendsNonFinite(node)) return "sends NaN or Inf to another rank";
    return this.report.names.reason_text[this.nodes.reason[node]];
  }

  /**
   * True if the calls were paired heuristically, not by name or by the user's mapping.
   * @param {number} node
   */
  isGuessed(node) {
    return !["", "name", "mapping"].includes(this.report.names.basis[this.nodes.basis[node]]);
  }

  /**
   * Returns the module's path in one run, or "" if that run does not have it or the node is not a module.
   * @param {number} node
   * @param {Side} side
   */
  getModulePath(node, side) {
    if (this.getKind(node) !== "module" || !this.hasSide(node, side)) return "";
    return this.getText(node, side === this.getPrimarySide(node) ? "module" : "golden_module");
  }

  /** @param {number} node @param {Side} side */
  getOverflowLevel(node, side) {
    return this.report.names.overflow[this.tables[side].overflow[node]];
  }

  /** @param {number} node @param {Side} side @param {string} pattern  has {} in place of the call counter */
  getName(node, side = this.getPrimarySide(node), pattern = this.getSideText(node, side, "name")) {
    const counterIndex = pattern.lastIndexOf("{}"),
      call = this.tables[side].call[node];
    return counterIndex < 0 || call < 0
      ? pattern
      : pattern.slice(0, counterIndex) + call + pattern.slice(counterIndex + 2);
  }

  /**
   * Returns the name that the target's first rank recorded, with stage-local layer numbers.
   * @param {number} node
   */
  getRecordedName(node) {
    return this.getName(node, "target", this.getText(node, "recorded_name"));
  }

  /**
   * Splits a module's name into path, class and suffix. The path includes wrapper modules.
   * @param {number} node
   * @param {Side} side
   */
  parseModuleName(node, side) {
    const isNamed = node >= 0 && ["module", "gradient", "update"].includes(this.getKind(node));
    const [, path = "", type = "", suffix = ""] =
      (isNamed && MODULE_NAME.exec(this.getSideText(node, side, "name"))) || [];
    return { path: path ? path.split(".") : [], type, suffix };
  }

  /**
   * Returns the label for a tree row: the name relative to the parent, and secondary text.
   * @param {number} node
   * @param {Side} side
   */
  getLabel(node, side) {
    const call = this.tables[side].call[node];
    const { path, type, suffix } = this.parseModuleName(node, side);
    if (!type) {
      const [, stem, pass] = API_NAME.exec(this.getSideText(node, side, "name")) || [];
      if (!stem) return [this.getName(node, side), ""];
      return [stem, pass === "backward" ? `${call} backward` : String(call)];
    }
    const parentPath = this.parseModuleName(this.getParent(node, side), side).path;
    const start = path.findIndex((part, i) => part !== parentPath[i]);
    const relativePath = start < 0 || !this.getText(node, "module") ? "" : path.slice(start).join(".");
    if (suffix === "update") return [suffix, this.getText(node, "module") || type];
    if (suffix === "parameters_grad") return [suffix, relativePath || type];
    return [relativePath || type, [relativePath && type, suffix === "backward" && suffix].filter(Boolean).join(" ")];
  }

  /** Returns the nodes in completion order, in which a module follows its children. */
  getExecutionOrder() {
    return this.findNodes((node) => this.getKind(node) !== "collection").sort(
      (a, b) => this.subtreeEnds[a] - this.subtreeEnds[b] || b - a,
    );
  }
}
