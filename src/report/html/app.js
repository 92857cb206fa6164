// Holds the selected node, synchronizes the views and the URL with it, and handles the keyboard.
import { ColorScheme } from "./color_scheme.js";
import { showCoverage } from "./coverage.js";
import { Report } from "./data.js";
import { renderNodeDetails } from "./details.js";
import { createElement, getElement, preventNumberWrapping, setChildren } from "./dom.js";
import { showDriftTables } from "./drift.js";
import { FILTERS } from "./filters.js";
import { describeMicroStep, formatCount, parseHash } from "./format.js";
import { getWeightName } from "./slot_selection.js";
import { HeatMap } from "./heat_map.js";
import { Mapping } from "./mapping.js";
import { Plot } from "./plot.js";
import { findSameCall } from "./same_call.js";
import { showSummary } from "./summary.js";
import { Toolbar } from "./toolbar.js";
import { Tree } from "./tree.js";
import { UrlHistory } from "./url_history.js";
import { WorkItem } from "./work_item.js";
/** @import { Table, WorkItemEntry } from "./data.js" */
/** @import { SlotPredicate } from "./slot_selection.js" */
/** @import { NodeGroup } from "./filters.js" */

const ARROW_KEYS = ["ArrowUp", "ArrowDown", "ArrowLeft", "ArrowRight"];
const NARROW_SCREEN = "(max-width: 900px)"; // must match layout.css

class App {
  /** @param {Report} report @param {Table} ranks */
  constructor(report, ranks) {
    this.report = report;
    /** @type {WorkItem | undefined} */
    this.workItem = undefined;
    this.node = -1;
    /**
     * The user's last selection. The same call is looked up in each micro-step that they open.
     * @type {{workItem: WorkItem, node: number} | undefined}
     */
    this.lastSelection = undefined;
    /** @type {number[]} */
    this.matches = [];
    /** Actions wait for parts to decompress, so they are serialized on this promise. */
    this.lastAction = Promise.resolve();
    this.pendingCount = 0;
    this.urlHistory = new UrlHistory((hash) => this.enqueue(() => this.followHash(hash)));
    const selectNode = (/** @type {number} */ node) => this.selectNode(node);
    this.mapping = new Mapping(() => this.enqueue(() => this.showMapping()));
    this.toolbar = new Toolbar(
      report,
      (entry) => this.enqueue(() => this.openAtSameCall(entry)),
      () => this.applyQuery(),
    );
    this.tree = new Tree(report, this.mapping, selectNode);
    this.plot = new Plot(selectNode);
    this.heatMap = new HeatMap(report, ranks, (row) => this.enqueue(() => this.goTo(row)));
    this.colorScheme = new ColorScheme(() => [this.plot, this.heatMap].forEach(({ chart }) => chart.redraw()));
    this.addEventListeners();
  }

  /** @param {() => Promise<unknown>} action */
  enqueue(action) {
    document.body.setAttribute("aria-busy", String(++this.pendingCount > 0));
    this.lastAction = this.lastAction
      .then(action)
      .catch(showFailure)
      .then(() => document.body.setAttribute("aria-busy", String(--this.pendingCount > 0)));
  }

  /** Opens the node that the URL names, otherwise the first divergence, otherwise the first warning. */
  async start() {
    await this.followHash(location.hash);
    this.urlHistory.isLoading = false;
    document.body.dataset.state = "ready";
    getElement("tree").focus({ preventScroll: true });
  }

  /** @param {string} hash */
  async followHash(hash) {
    const { row } = parseHash(hash);
    if (this.report.findEntry(row)) return this.showRow(row);
    if (!this.workItem || !hash) await this.goToFirst();
    if (!hash) return;
    const rowCount = this.report.entries.reduce((sum, entry) => sum + entry.rows, 0);
    showMessage(
      `Row ${hash} does not exist: this result has rows #0 to #${rowCount - 1}. The link may be for another result.`,
    );
  }

  goToFirst() {
    const { summary, entries } = this.report;
    if (summary.origins.length > 0) return this.goTo(summary.origins[0].row);
    if (entries.length === 0) throw new Error("the result has no nodes");
    const included = entries.filter((entry) => entry.part >= 0);
    return this.openAtSameCall(included.find((entry) => this.toolbar.mayHaveMatches(entry)) || included[0]);
  }

  /** @param {WorkItemEntry} entry */
  async openEntry(entry) {
    if (this.workItem && this.workItem.entry === entry) return this.workItem;
    const [workItem, step] = await Promise.all([WorkItem.load(this.report, entry), this.report.loadStep(entry.step)]);
    this.workItem = workItem;
    this.node = -1;
    this.toolbar.show(entry);
    this.plot.show(workItem);
    this.heatMap.show(entry.step, step);
    this.applyQuery();
    setChildren(getElement("details"));
    showMessage("");
    return workItem;
  }

  /**
   * Opens a micro-step at the previously selected call, otherwise at its first origin or match.
   * @param {WorkItemEntry} entry
   */
  async openAtSameCall(entry) {
    const workItem = await this.openEntry(entry),
      lastSelection = this.lastSelection;
    if (workItem.size === 0) return this.urlHistory.show(entry.first_row);
    const sameCall = lastSelection ? findSameCall(lastSelection.workItem, lastSelection.node, workItem) : -1;
    const origins = this.toolbar.isFiltering()
      ? []
      : workItem.findNodes((node) => workItem.getGrade(node) === "origin");
    this.selectNode(sameCall >= 0 ? sameCall : [...origins, ...this.matches, 0][0]);
    if (!lastSelection) return;
    this.lastSelection = lastSelection;
    const name =
      lastSelection.workItem.getText(lastSelection.node, "module") ||
      lastSelection.workItem.getName(lastSelection.node);
    if (sameCall < 0) showMessage(`${name} was not called in ${describeMicroStep(entry, this.report.hasReplicas)}.`);
  }

  /** @param {number} row */
  async goTo(row) {
    await this.showRow(row);
    this.urlHistory.show(row);
  }

  /** @param {number} row */
  async showRow(row) {
    const entry = /** @type {WorkItemEntry} */ (this.report.findEntry(row));
    const workItem = await this.openEntry(entry),
      origin = this.report.summary.origins.find((item) => item.row === row);
    if (origin) this.toolbar.show(entry, origin.replica);
    if (workItem.size > 0) return this.showNode(row - entry.first_row);
    showMessage(
      `Row #${row} was omitted to limit the report's size. To print it, run: rankdiff show RESULT.h5 '#${row}'`,
    );
  }

  /**
   * Shows only the nodes that one of the summary's counts includes, and selects the first.
   * @param {NodeGroup} group
   */
  async showGroup(group) {
    this.toolbar.showOnly(group);
    getElement("tree").focus({ preventScroll: true });
    if (!(await this.goToMatchIn(this.report.entries, 1)))
      showMessage(
        "The micro-steps in this report contain none of these nodes. Export with a larger --html-size to include more.",
      );
  }

  /** @param {number} node */
  selectNode(node) {
    this.showNode(node);
    this.urlHistory.show(/** @type {WorkItem} */ (this.workItem).entry.first_row + node);
  }

  /** @param {number} node */
  showNode(node) {
    const workItem = /** @type {WorkItem} */ (this.workItem);
    showMessage("");
    this.lastSelection = { workItem, node };
    this.node = node;
    this.tree.select(node);
    this.plot.select(node);
    this.heatMap.select(workItem.getText(node, "layer"), workItem.getDirection(node));
    this.showPosition();
    this.enqueue(async () => {
      if (workItem !== this.workItem || node !== this.node) return;
      setChildren(getElement("details"), ...(await this.renderDetails())).scrollTop = 0;
    });
  }

  renderDetails() {
    const workItem = /** @type {WorkItem} */ (this.workItem),
      { row, weightName } = parseHash(location.hash);
    /** @type {SlotPredicate} */
    const isRequested =
      weightName && row === workItem.entry.first_row + this.node
        ? (slot) => getWeightName(slot.module, slot.name) === weightName
        : this.toolbar.createSlotPredicate();
    return renderNodeDetails(workItem, this.node, this.mapping, isRequested);
  }

  async showMapping() {
    const focusSelector =
      document.activeElement === getElement("with-guesses") ? "#with-guesses" : "#details .controls button";
    this.tree.render();
    setChildren(getElement("details"), ...(await this.renderDetails()));
    /** @type {HTMLElement} */ (document.querySelector(focusSelector) || getElement("details")).focus();
  }

  applyQuery() {
    const workItem = /** @type {WorkItem} */ (this.workItem);
    this.matches = this.toolbar.findMatches(workItem);
    const note =
      workItem.size > 0
        ? "No node in this micro-step matches. Press Next (n) to search the other micro-steps."
        : `This micro-step's ${formatCount(workItem.entry.rows, "node")} were omitted to limit the report's size. ` +
          "Export with a larger --html-size, " +
          `or print them with rankdiff show, starting at row #${workItem.entry.first_row}.`;
    this.tree.show(workItem, this.toolbar.isFiltering() ? this.matches : undefined, note);
    this.showPosition();
  }

  showPosition() {
    const index = this.matches.indexOf(this.node),
      count = this.matches.length,
      isFiltering = this.toolbar.isFiltering();
    const total = isFiltering
      ? formatCount(count, "match", "matches")
      : formatCount(count, "error or warning", "errors and warnings");
    setChildren(
      getElement("position"),
      (isFiltering || count > 0) && `${index >= 0 ? `${index + 1} of ` : ""}${total}`,
    );
  }

  /**
   * Selects the next or previous match, across all micro-steps, and wraps around.
   * @param {1 | -1} direction
   */
  async goToNextMatch(direction) {
    const workItem = /** @type {WorkItem} */ (this.workItem),
      entries = this.report.entries,
      start = entries.indexOf(workItem.entry);
    const isSelectionHidden = this.node < 0 || !this.tree.visibleNodes.includes(this.node);
    const ahead = this.matches.filter(
      (node) => isSelectionHidden || workItem.compareCausally(node, this.node) * direction > 0,
    );
    if (ahead.length > 0) return this.selectNode(ahead[direction > 0 ? 0 : ahead.length - 1]);
    const searchOrder = entries.map((_, i) => entries[(start + direction * (i + 1) + entries.length) % entries.length]);
    if (!(await this.goToMatchIn(searchOrder, direction)))
      setChildren(getElement("position"), "No matches in this report");
  }

  /**
   * Selects the first or last match of the first entry that has one. Returns false if none has.
   * @param {WorkItemEntry[]} entries
   * @param {1 | -1} direction
   */
  async goToMatchIn(entries, direction) {
    for (const entry of entries.filter((item) => this.toolbar.mayHaveMatches(item))) {
      const matches = this.toolbar.findMatches(await WorkItem.load(this.report, entry));
      if (matches.length === 0) continue;
      await this.goTo(entry.first_row + matches[direction > 0 ? 0 : matches.length - 1]);
      return true;
    }
    return false;
  }

  /** @param {1 | -1} direction */
  async stepMicroStep(direction) {
    const entries = this.report.entries,
      entry = entries[entries.indexOf(/** @type {WorkItem} */ (this.workItem).entry) + direction];
    if (entry) await this.openAtSameCall(entry);
  }

  /** @returns {Record<string, () => void>} by key */
  createCommands() {
    const showDialog = (/** @type {string} */ id) => /** @type {HTMLDialogElement} */ (getElement(id)).showModal();
    return {
      n: () => this.enqueue(() => this.goToNextMatch(1)),
      p: () => this.enqueue(() => this.goToNextMatch(-1)),
      f: () => this.enqueue(() => this.goToFirst()),
      j: () => this.tree.handleKey("ArrowDown"),
      k: () => this.tree.handleKey("ArrowUp"),
      t: () => this.colorScheme.toggle(),
      c: () => showDialog("coverage"),
      "?": () => showDialog("help"),
      "]": () => this.enqueue(() => this.stepMicroStep(1)),
      "[": () => this.enqueue(() => this.stepMicroStep(-1)),
      "+": () => this.plot.zoomBy(2),
      "-": () => this.plot.zoomBy(0.5),
      "/": () => this.toolbar.search.select(),
      Escape: () => {
        this.toolbar.clear();
        getElement("tree").focus();
      },
      ...Object.fromEntries(ARROW_KEYS.map((key) => [key, () => this.tree.handleKey(key)])),
      ...Object.fromEntries(FILTERS.map((_, i) => [i + 1, () => this.toolbar.toggle(i)])),
    };
  }

  addEventListeners() {
    const commands = this.createCommands();
    for (const [id, key] of Object.entries({
      next: "n",
      previous: "p",
      theme: "t",
      "open-coverage": "c",
      "open-help": "?",
    }))
      getElement(id).onclick = commands[key];
    document.onkeydown = (event) => {
      const isSearch = event.target === this.toolbar.search && event.key === "Enter";
      const command = isSearch
        ? commands[event.shiftKey ? "p" : "n"]
        : !isHandledByFocusedElement(event) && commands[event.key];
      if (!command || event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
      event.preventDefault();
      command();
    };
    // On a narrow screen the details are below the fold, so a link would seem to do nothing.
    document.onclick = ({ target }) => {
      if (/** @type {Element} */ (target).closest("a") && matchMedia(NARROW_SCREEN).matches)
        requestAnimationFrame(() => getElement("details").scrollIntoView());
    };
    getElement("coverage").onclick = ({ target }) => {
      if (/** @type {Element} */ (target).closest("a, .link"))
        /** @type {HTMLDialogElement} */ (getElement("coverage")).close();
    };
  }
}

/**
 * True if the focused element handles the key itself.
 * @param {KeyboardEvent} event
 */
function isHandledByFocusedElement({ key, target, defaultPrevented }) {
  const focused = /** @type {Element} */ (target);
  if (key === "Escape") return false;
  if (focused.matches("#toolbar select")) return ARROW_KEYS.includes(key) || /^\d$/.test(key);
  return (
    defaultPrevented || focused.matches("#search, select") || (focused.id === "details" && ARROW_KEYS.includes(key))
  );
}

/** @param {string} text  is shown until another node is selected */
function showMessage(text) {
  setChildren(getElement("message"), ...preventNumberWrapping(text));
}

/** @param {unknown} error */
function showFailure(error) {
  document.body.dataset.state = "failed";
  setChildren(
    getElement("failure"),
    createElement("b", "", "This report cannot be displayed. "),
    `The file may be corrupt, or the browser may be too old (${error}).`,
  );
}

async function main() {
  const report = await Report.open();
  const app = new App(report, (await report.loadPart(report.index.ranks)).ranks);
  const showGroup = (/** @type {NodeGroup} */ group) => app.enqueue(() => app.showGroup(group));
  showSummary(report, showGroup);
  showCoverage(report, showGroup);
  showDriftTables(report.index);
  app.enqueue(() => app.start());
}

main().catch(showFailure);
