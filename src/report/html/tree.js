// The call trees of both runs, side by side. Only the visible rows are rendered.
import { createElement, getElement, setChildren } from "./dom.js";
import { MARKS, createMark, formatShort } from "./format.js";
/** @import { Report, Side } from "./data.js" */
/** @import { Mapping } from "./mapping.js" */
/** @import { WorkItem } from "./work_item.js" */

const ROW_HEIGHT = 22; // must match .row in tree_style.css
const OVERSCAN_ROWS = 6;

export class Tree {
  /** @param {Report} report @param {Mapping} mapping @param {(node: number) => void} onSelect */
  constructor(report, mapping, onSelect) {
    this.mapping = mapping;
    this.onSelect = onSelect;
    this.viewport = getElement("tree");
    /** @type {WorkItem | undefined} */
    this.workItem = undefined;
    /**
     * The nodes that are not collapsed or filtered out.
     * @type {number[]}
     */
    this.visibleNodes = [];
    /**
     * Without a filter, the expanded nodes. With a filter, the collapsed nodes.
     * @type {Set<number>}
     */
    this.toggled = new Set();
    /** @type {Set<number> | undefined} */
    this.matches = undefined;
    /**
     * The matches and their ancestors.
     * @type {Set<number>}
     */
    this.retainedNodes = new Set();
    this.selected = -1;
    /** @param {string} title @param {string} aside */
    const renderHeading = (title, aside) => createElement("div", "", title, createElement("span", "aside", aside));
    setChildren(
      getElement("tree-head"),
      renderHeading(report.summary.golden ? "Target" : "Run", "ranks"),
      renderHeading("Status", "error"),
      report.summary.golden ? renderHeading("Golden", "ranks") : renderHeading("Reason", ""),
    );
    this.viewport.onscroll = () => this.render();
    new ResizeObserver(() => this.render()).observe(this.viewport);
    this.viewport.onclick = (event) => this.handleClick(/** @type {Element} */ (event.target), event.detail);
    this.viewport.onkeydown = (event) => {
      if (!event.altKey && !event.ctrlKey && !event.metaKey && this.handleKey(event.key)) event.preventDefault();
    };
  }

  /**
   * @param {WorkItem} workItem
   * @param {number[] | undefined} matches  undefined without a filter
   * @param {string} note  is shown if there are no rows
   */
  show(workItem, matches, note) {
    if (workItem !== this.workItem) this.selected = -1;
    this.workItem = workItem;
    this.matches = matches && new Set(matches);
    this.retainedNodes = new Set(matches);
    for (const node of this.retainedNodes)
      if (workItem.getParent(node) >= 0) this.retainedNodes.add(workItem.getParent(node));
    this.toggled = new Set(
      matches ? [] : workItem.findNodes((node) => workItem.getParent(node) < 0 && workItem.getKind(node) === "module"),
    );
    setChildren(getElement("tree-note"), note);
    this.viewport.scrollTop = 0;
    this.updateVisibleNodes();
    if (this.selected >= 0 && (!matches || matches.includes(this.selected))) this.select(this.selected);
  }

  /**
   * Selects the node and reveals it, even if it is collapsed or filtered out.
   * @param {number} node
   */
  select(node) {
    const workItem = /** @type {WorkItem} */ (this.workItem);
    const isFirst = this.selected < 0;
    this.selected = node;
    this.retainedNodes.add(node);
    for (const ancestor of workItem.getAncestors(node)) {
      this.retainedNodes.add(ancestor);
      this.setOpen(ancestor, true);
    }
    this.updateVisibleNodes();
    const top = this.visibleNodes.indexOf(node) * ROW_HEIGHT,
      { scrollTop, clientHeight } = this.viewport;
    const nearest = Math.max(top + ROW_HEIGHT - clientHeight, Math.min(scrollTop, top));
    const centered = Math.round((top - clientHeight / 2) / ROW_HEIGHT) * ROW_HEIGHT;
    this.viewport.scrollTop = isFirst || Math.abs(nearest - scrollTop) > ROW_HEIGHT ? centered : nearest;
    this.render();
  }

  /** @param {number} node */
  isOpen(node) {
    return this.toggled.has(node) !== Boolean(this.matches);
  }

  /** @param {number} node @param {boolean} open */
  setOpen(node, open) {
    if (open !== this.isOpen(node) && !this.toggled.delete(node)) this.toggled.add(node);
  }

  /** @param {number} node */
  isExpandable(node) {
    const subtreeEnds = /** @type {WorkItem} */ (this.workItem).subtreeEnds;
    for (let child = node + 1; child < subtreeEnds[node]; child = subtreeEnds[child]) {
      if (!this.matches || this.retainedNodes.has(child)) return true;
    }
    return false;
  }

  updateVisibleNodes() {
    const workItem = /** @type {WorkItem} */ (this.workItem);
    this.visibleNodes = [];
    for (let node = 0; node < workItem.size;) {
      const isRetained = !this.matches || this.retainedNodes.has(node);
      if (isRetained) this.visibleNodes.push(node);
      node = isRetained && this.isOpen(node) ? node + 1 : workItem.subtreeEnds[node];
    }
    getElement("tree-rows").style.height = `${this.visibleNodes.length * ROW_HEIGHT}px`;
    getElement("tree-note").hidden = this.visibleNodes.length > 0;
    this.render();
  }

  render() {
    const workItem = this.workItem;
    if (!workItem) return;
    const first = Math.max(0, Math.floor(this.viewport.scrollTop / ROW_HEIGHT) - OVERSCAN_ROWS);
    const count = Math.ceil(this.viewport.clientHeight / ROW_HEIGHT) + 2 * OVERSCAN_ROWS;
    setChildren(
      getElement("tree-rows"),
      ...this.visibleNodes.slice(first, first + count).map((node, i) => this.renderRow(workItem, node, first + i)),
    );
    this.viewport.setAttribute("aria-activedescendant", `node-${this.selected}`);
  }

  /** @param {WorkItem} workItem @param {number} node @param {number} position */
  renderRow(workItem, node, position) {
    const grade = workItem.getGrade(node),
      error = workItem.getError(node);
    const status = createElement(
      "div",
      "",
      createMark(grade),
      createElement("span", "colored word", grade),
      workItem.isGuessed(node) && createMark("guessed"),
      createElement("span", "aside", !Number.isNaN(error) && formatShort(error)),
    );
    const other = workItem.report.summary.golden
      ? this.renderCell(workItem, node, "golden")
      : createElement("div", "dim", createElement("span", "name", workItem.getReason(node)));
    const isContext = this.matches && !this.matches.has(node);
    const row = createElement(
      "div",
      `row columns ${grade}${isContext ? " context" : ""}`,
      this.renderCell(workItem, node, "target"),
      status,
      other,
    );
    row.id = `node-${node}`;
    row.style.top = `${position * ROW_HEIGHT}px`;
    row.setAttribute("role", "treeitem");
    row.setAttribute("aria-level", String(workItem.getAncestors(node).length + 1));
    row.setAttribute("aria-selected", String(node === this.selected));
    if (this.isExpandable(node)) row.setAttribute("aria-expanded", String(this.isOpen(node)));
    return row;
  }

  /** @param {WorkItem} workItem @param {number} node @param {Side} side */
  renderCell(workItem, node, side) {
    const counterpart = side !== workItem.getPrimarySide(node) && this.mapping.getCounterpartPath(workItem, node);
    if (counterpart || !workItem.hasSide(node, side))
      return createElement("div", "absent", counterpart && `⇄ ${counterpart}`);
    const [main, secondary] = workItem.getLabel(node, side),
      overflow = workItem.getOverflowLevel(node, side);
    const cell = createElement(
      "div",
      "call",
      createElement("span", "expander", this.isExpandable(node) && (this.isOpen(node) ? "▾" : "▸")),
      createElement(
        "span",
        "name",
        workItem.getKind(node) === "module" ? createElement("b", "", main) : main,
        " ",
        createElement("span", "dim", secondary),
      ),
      overflow && createElement("span", "colored overflow", `${MARKS.overflow} ${overflow}`),
      createElement("span", "aside", workItem.getSideText(node, side, "ranks").replace(/^(.{12}).+/, "$1…")),
    );
    cell.title = workItem.getName(node, side);
    cell.style.setProperty("--depth", String(workItem.getAncestors(node, side).length));
    return cell;
  }

  /** @param {Element} target @param {number} clickCount */
  handleClick(target, clickCount) {
    const row = target.closest(".row");
    if (!row) return;
    const node = Number(row.id.replace("node-", ""));
    if (target.matches(".expander") || clickCount === 2) this.setOpen(node, !this.isOpen(node));
    this.onSelect(node);
  }

  /**
   * Returns true if the tree handles `key`.
   * @param {string} key
   */
  handleKey(key) {
    const node = this.selected,
      last = this.visibleNodes.length - 1,
      index = this.visibleNodes.indexOf(node);
    if (!this.workItem || last < 0) return false;
    const page = Math.floor(this.viewport.clientHeight / ROW_HEIGHT),
      isExpandable = index >= 0 && this.isExpandable(node);
    if (isExpandable && ["Enter", " ", this.isOpen(node) ? "ArrowLeft" : "ArrowRight"].includes(key)) {
      this.setOpen(node, !this.isOpen(node));
      this.updateVisibleNodes();
      return true;
    }
    const destination = {
      ArrowDown: index + 1,
      ArrowUp: index - 1,
      PageDown: index + page,
      PageUp: index - page,
      Home: 0,
      End: last,
      ArrowRight: isExpandable ? index + 1 : index,
      ArrowLeft: this.workItem.getParent(node) < 0 ? index : this.visibleNodes.indexOf(this.workItem.getParent(node)),
    }[key];
    if (destination !== undefined) this.onSelect(this.visibleNodes[Math.max(0, Math.min(destination, last))]);
    return destination !== undefined;
  }
}
