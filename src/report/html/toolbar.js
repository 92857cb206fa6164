// The step, replica and micro-step menus, the search field and the filters.
import { createElement, getElement, setChildren } from "./dom.js";
import { FILTERS, getFilter } from "./filters.js";
import { MARKS, createMark, parseRanks } from "./format.js";
import { matchesSearch, matchesSlotName, parseSearch } from "./search.js";
/** @import { Report, WorkItemEntry } from "./data.js" */
/** @import { NodeGroup } from "./filters.js" */
/** @import { SlotPredicate } from "./slot_selection.js" */
/** @import { WorkItem } from "./work_item.js" */

/** @type {("step" | "replica" | "micro_step")[]} */
const AXES = ["step", "replica", "micro_step"];
const SEVERITY_FILTER_COUNT = 3; // the number of leading FILTERS that label a micro-step in the menus
const DEFAULT_FILTERS = ["Errors", "Warnings"].map(getFilter);

/**
 * Returns the entry's values on `axis`. An entry that covers several replicas is listed under each of them.
 * @param {WorkItemEntry} entry
 * @param {typeof AXES[0]} axis
 */
function getAxisValues(entry, axis) {
  if (axis !== "replica") return [entry[axis]];
  return parseRanks(entry.replicas).flatMap(([from, to]) => Array.from({ length: to - from + 1 }, (_, i) => from + i));
}

/**
 * Creates the menu options for `axis`, each labeled with its worst status.
 * @param {WorkItemEntry[]} entries
 * @param {typeof AXES[0]} axis
 */
function createOptions(entries, axis) {
  /** @type {Map<number, {label: string, worst: number, isIncluded: boolean}>} */
  const options = new Map();
  for (const entry of entries) {
    const values = getAxisValues(entry, axis),
      severity = entry.counts.findIndex((count) => count > 0);
    for (const value of values) {
      const label =
        value < 0 ? "after backward" : values.length > 1 ? `${value} (group ${entry.replicas})` : String(value);
      const option = options.get(value) || { label, worst: SEVERITY_FILTER_COUNT, isIncluded: false };
      if (severity >= 0) option.worst = Math.min(option.worst, severity);
      if (entry.part >= 0) option.isIncluded = true;
      options.set(value, option);
    }
  }
  return [...options].map(([value, { label, worst, isIncluded }]) => {
    const words = [
      label,
      worst < SEVERITY_FILTER_COUNT && `${MARKS[FILTERS[worst].grade]} ${FILTERS[worst].grade}`,
      !isIncluded && "(omitted)",
    ];
    return new Option(words.filter(Boolean).join(" "), String(value));
  });
}

export class Toolbar {
  /**
   * @param {Report} report
   * @param {(entry: WorkItemEntry) => void} onEntrySelected
   * @param {() => void} onQueryChange
   */
  constructor(report, onEntrySelected, onQueryChange) {
    this.report = report;
    this.onQueryChange = onQueryChange;
    this.search = /** @type {HTMLInputElement} */ (getElement("search"));
    this.search.oninput = onQueryChange;
    /** @type {Set<NodeGroup>} the enabled filters */
    this.activeFilters = new Set();
    /** @type {NodeGroup | undefined} the nodes of a clicked count; the filters and the search narrow them */
    this.group = undefined;
    getElement("group").onclick = () => {
      this.group = undefined;
      this.notifyChange();
      getElement("tree").focus();
    };
    this.buttons = FILTERS.map((filter, i) =>
      Object.assign(createElement("button", filter.grade), {
        id: `filter-${filter.name.toLowerCase()}`,
        title: `Show only these nodes (${i + 1}). The count is for this micro-step`,
        onclick: () => this.toggle(i),
      }),
    );
    setChildren(getElement("filters"), createElement("span", "dim", "In this micro-step:"), ...this.buttons);
    this.menus = AXES.map((axis) => /** @type {HTMLSelectElement} */ (getElement(axis)));
    for (const menu of this.menus) menu.onchange = () => onEntrySelected(this.getSelectedEntry());
    /** @type {HTMLElement} */ (getElement("replica").parentElement).hidden = !report.hasReplicas;
  }

  /** Falls back to the first replica or micro-step if the selected step does not have the selected one. */
  getSelectedEntry() {
    return AXES.reduce((entries, axis, i) => {
      const matching = entries.filter((entry) => getAxisValues(entry, axis).includes(Number(this.menus[i].value)));
      return matching.length > 0 ? matching : entries;
    }, this.report.entries)[0];
  }

  /** @param {WorkItemEntry} current @param {number} replica  is selected if the entry covers it */
  show(current, replica = Number(this.menus[AXES.indexOf("replica")].value)) {
    const selected = {
      ...current,
      replica: getAxisValues(current, "replica").includes(replica) ? replica : current.replica,
    };
    AXES.reduce((entries, axis, i) => {
      const menu = this.menus[i],
        options = createOptions(entries, axis);
      // Replacing a menu's options resets its type-ahead, so only replace them if they changed.
      const joinLabels = (/** @type {HTMLOptionElement[]} */ list) => list.map((option) => option.text).join();
      if (joinLabels(options) !== joinLabels([...menu.options])) setChildren(menu, ...options);
      if (menu.value !== String(selected[axis])) menu.value = String(selected[axis]);
      return entries.filter((entry) => getAxisValues(entry, axis).includes(selected[axis]));
    }, this.report.entries);
    FILTERS.forEach(({ name, grade }, i) => {
      setChildren(
        this.buttons[i],
        createMark(grade),
        `${name} `,
        createElement("span", "dim", current.counts[i].toLocaleString("en")),
      );
    });
    this.showPressed();
  }

  showPressed() {
    FILTERS.forEach((filter, i) =>
      this.buttons[i].setAttribute("aria-pressed", String(this.activeFilters.has(filter))),
    );
    const chip = setChildren(
      getElement("group"),
      createElement("span", "name", this.group ? this.group.name : ""),
      "✕",
    );
    chip.hidden = !this.group;
  }

  notifyChange() {
    this.showPressed();
    this.onQueryChange();
  }

  /** @param {number} index */
  toggle(index) {
    if (!this.activeFilters.delete(FILTERS[index])) this.activeFilters.add(FILTERS[index]);
    this.notifyChange();
  }

  clear() {
    this.showOnly(undefined);
  }

  /** @param {NodeGroup | undefined} group */
  showOnly(group) {
    const filter = FILTERS.find((item) => item === group);
    this.search.value = "";
    this.activeFilters = new Set(filter && [filter]);
    this.group = filter ? undefined : group;
    this.notifyChange();
  }

  isFiltering() {
    return this.activeFilters.size > 0 || Boolean(this.group) || parseSearch(this.search.value).length > 0;
  }

  getEffectiveFilters() {
    return this.isFiltering() ? FILTERS.filter((filter) => this.activeFilters.has(filter)) : DEFAULT_FILTERS;
  }

  /**
   * Returns the nodes that Next and Previous visit: those that match the query, or without one, errors, warnings
   * and the transfers that carry NaN or Inf between them.
   * @param {WorkItem} workItem
   */
  findMatches(workItem) {
    const words = parseSearch(this.search.value),
      filters = this.getEffectiveFilters();
    const passesFilters = (/** @type {number} */ node) =>
      filters.length === 0 ||
      filters.some((filter) => filter.accepts(workItem, node)) ||
      (filters === DEFAULT_FILTERS && workItem.sendsNonFinite(node));
    return workItem
      .findNodes(
        (node) =>
          passesFilters(node) &&
          (!this.group || this.group.accepts(workItem, node)) &&
          (words.length === 0 || matchesSearch(workItem, node, words)),
      )
      .sort((a, b) => workItem.compareCausally(a, b));
  }

  /**
   * Returns a predicate for the slots that the search or the clicked count is about.
   * @returns {SlotPredicate}
   */
  createSlotPredicate() {
    const terms = parseSearch(this.search.value),
      acceptsSlot = this.group?.acceptsSlot;
    return (slot) =>
      terms.some((term) => matchesSlotName(term, slot.module, slot.name)) || Boolean(acceptsSlot?.(slot));
  }

  /**
   * Uses only the entry's counts, so that its part need not be decompressed.
   * @param {WorkItemEntry} entry
   */
  mayHaveMatches(entry) {
    const filters = this.getEffectiveFilters();
    return (
      entry.part >= 0 && (filters.length === 0 || filters.some((filter) => entry.counts[FILTERS.indexOf(filter)] > 0))
    );
  }
}
