// A node's slots: the statistics of both runs, and how the values of the ranks were merged.
import { SIDES } from "./data.js";
import { createButton, createDefinitionList, createElement, createText } from "./dom.js";
import {
  createMark,
  createRowLink,
  formatCount,
  formatErrorRatio,
  formatNumber,
  formatShort,
  getDisplayedError,
  labelRanks,
  parseRanks,
} from "./format.js";
import { renderTensorMetrics, renderTests } from "./metrics.js";
import { findWrongUpdate } from "./origins.js";
import { getWeightName, selectSlot } from "./slot_selection.js";
/** @import { SlotPredicate, SlotSummary } from "./slot_selection.js" */
/** @import { WorkItem } from "./work_item.js" */
/** @import { Part, Side } from "./data.js" */
/** @import { Child } from "./dom.js" */

const STATISTICS = ["max", "min", "mean", "norm"];
const KNOWN_BITS = [1, 1, 2, 4];
const INITIAL_RANK_COUNT = 16;

/** @type {Record<string, string>} */
const PLACEMENT_DESCRIPTIONS = {
  replicated: "replicated (all ranks must agree)",
  sharded: "sharded (the statistics cover all shards)",
  partial: "partial sum (the means of the ranks are added)",
  unknown: "placement unknown (neither replicated, sharded nor a partial sum)",
};

export class SlotList {
  /**
   * @param {WorkItem} workItem
   * @param {number} node
   * @param {Part} part
   * @param {number} firstSlot  of the part
   */
  constructor(workItem, node, part, firstSlot) {
    const { report } = workItem;
    this.report = report;
    this.names = report.names;
    this.texts = report.texts;
    this.sides = report.sides;
    this.gradientScale = report.summary.gradient_scale || 1;
    this.part = part;
    this.firstSlot = firstSlot;
    this.step = workItem.entry.step;
    this.module = workItem.getText(node, "module");
    this.blamedRanges = parseRanks(workItem.getText(node, "blamed_ranks"));
    /** The node's slots, as indices into the part. */
    this.slots = Array.from(
      { length: workItem.nodes.slot_count[node] },
      (_, i) => workItem.nodes.first_slot[node] - firstSlot + i,
    );
  }

  /** @param {number} slot @returns {SlotSummary} */
  summarizeSlot(slot) {
    const { name, reason, error, tolerance } = this.part.slots,
      { stats, known } = this.part.target;
    return {
      module: this.module,
      name: this.texts[name[slot]],
      status: this.getStatus(slot),
      reason: this.names.reason[reason[slot]],
      errorRatio: error[slot] / tolerance[slot],
      hasRankRows: this.isTensor(slot) && this.findRankRows(slot, "target").length > 0,
      isNonFinite: KNOWN_BITS.some((bit, i) => (known[slot] & bit) !== 0 && !Number.isFinite(stats[4 * slot + i])),
    };
  }

  /**
   * Returns the slot to expand, and whether it is a mismatch or was requested.
   * @param {SlotPredicate} isRequested @param {boolean} isCommunication
   */
  findPrimarySlot(isRequested, isCommunication) {
    const summaries = this.slots.map((slot) => this.summarizeSlot(slot)),
      index = selectSlot(summaries, isRequested, isCommunication),
      summary = summaries[index];
    const isNotable =
      ["error", "warning"].includes(summary.status) || isRequested(summary) || (isCommunication && summary.isNonFinite);
    return { slot: this.slots[index], isNotable };
  }

  /**
   * Renders a link to the origin if the slot holds a weight that an earlier step updated wrongly.
   * @param {number} slot
   */
  renderWrongUpdate(slot) {
    const weightName = getWeightName(this.module, this.texts[this.part.slots.name[slot]]);
    const origin = weightName && findWrongUpdate(this.report.summary.origins, weightName, this.step);
    return (
      origin &&
      createText(
        "p",
        "explanation origin",
        "The difference in this weight is not only round-off: ",
        createRowLink(origin.row, `its update in step ${origin.step}`),
        " differs.",
      )
    );
  }

  /**
   * True if the statistics of a mismatching tensor agree, although its elements do not.
   * @param {number} slot
   */
  isReordered(slot) {
    const { error, tolerance, reason } = this.part.slots,
      tensors = this.part.tensors;
    return (
      this.getStatus(slot) !== "pass" &&
      ["value", "parameter", "unconfirmed"].includes(this.names.reason[reason[slot]]) &&
      error[slot] <= tolerance[slot] &&
      tensors.relative_l2[tensors.slot.indexOf(slot + this.firstSlot)] > tolerance[slot]
    );
  }

  /** @param {number} slot */
  getStatus(slot) {
    return this.names.status[this.part.slots.status[slot]];
  }

  /** @param {number} slot */
  getError(slot) {
    return getDisplayedError(this.getStatus(slot), this.part.slots.error[slot], this.part.slots.tolerance[slot]);
  }

  /** @param {Side} side */
  getSideLabel(side) {
    return this.sides.length > 1 ? side : "run";
  }

  /** @param {number} slot */
  getSides(slot) {
    return this.sides.filter((side) => this.part[side].placement[slot] !== 0);
  }

  /**
   * Formats a tensor's dtype and per-rank shape, or a non-tensor value.
   * @param {number} slot
   * @param {Side} side
   */
  formatValue(slot, side) {
    const { dtype, form } = this.part[side];
    return this.isTensor(slot) ? `${this.names.dtype[dtype[slot]]} ${this.texts[form[slot]]}` : this.texts[form[slot]];
  }

  /** @param {number} slot */
  isTensor(slot) {
    return this.names.value_kind[this.part.slots.kind[slot]] === "tensor";
  }

  /**
   * The card's body is rendered when it is first expanded.
   * @param {number} slot
   * @param {boolean} isOpen
   */
  renderCard(slot, isOpen) {
    const name = this.part.slots.name,
      error = this.getError(slot),
      status = this.getStatus(slot);
    const values = [...new Set(this.getSides(slot).map((side) => this.formatValue(slot, side)))];
    const card = createElement(
      "details",
      `slot ${status}`,
      createElement(
        "summary",
        "",
        createMark(status),
        createElement("b", "", this.texts[name[slot]]),
        createElement("code", "name dim", this.isTensor(slot) ? values[0] : values.join(" vs. ")),
        createElement("code", "colored", Number.isNaN(error) ? status : formatShort(error)),
      ),
    );
    const renderBodyOnce = () => card.childElementCount === 1 && card.append(this.renderBody(slot));
    card.ontoggle = renderBodyOnce;
    card.open = isOpen;
    if (isOpen) renderBodyOnce();
    return card;
  }

  /** @param {number} slot */
  renderBody(slot) {
    const { tolerance, reason } = this.part.slots,
      errorText = formatErrorRatio(this.getError(slot), tolerance[slot]);
    const sides = this.getSides(slot),
      wrongUpdate = this.renderWrongUpdate(slot);
    const reasonText = this.isReordered(slot)
      ? "the statistics agree, but the shards are in the wrong order. The metrics are for the order that the layout implies"
      : wrongUpdate && this.names.reason[reason[slot]] === "drift"
        ? "within the allowance for drift"
        : this.names.reason_text[reason[slot]];
    return createElement(
      "div",
      "",
      wrongUpdate || false,
      createText(
        "p",
        "",
        createElement("span", "colored", this.getStatus(slot)),
        `: ${reasonText}`,
        errorText && `; error ${errorText}`,
      ),
      renderTests(this.part.tensors, slot + this.firstSlot, this.report),
      sides.some((side) => this.part[side].known[slot] || this.findRankRows(slot, side).length) &&
        this.renderTable(slot, INITIAL_RANK_COUNT),
      createDefinitionList(
        sides.map((side) => [
          this.getSideLabel(side),
          createText("code", "", this.formatValue(slot, side)),
          this.isTensor(slot) && this.describePlacement(slot, side),
        ]),
      ),
      this.isScaled(slot) &&
        createText(
          "p",
          "dim gradient-scale",
          `The target was divided by the expected gradient scale, ${this.gradientScale}, before the comparison.`,
        ),
      renderTensorMetrics(this.part.tensors, slot + this.firstSlot, this.texts),
    );
  }

  /**
   * The result does not store which slots the gradient scale applies to, so this infers it from the differences.
   * @param {number} slot
   */
  isScaled(slot) {
    return STATISTICS.some((_, i) => {
      const [target, golden] = SIDES.map((side) => this.part[side].stats[4 * slot + i]);
      const computeResidual = (/** @type {number} */ scale) =>
        Math.abs(target / scale - golden - this.part.slots.difference[4 * slot + i]);
      return computeResidual(this.gradientScale) < computeResidual(1) / 2;
    });
  }

  /** @param {number} slot @param {Side} side */
  describePlacement(slot, side) {
    const table = this.part[side];
    const placement = this.names.placement[table.placement[slot]],
      overTp = this.names.placement[table.tp_placement[slot]];
    const gradient = this.names.flag[table.requires_grad[slot]] === "True" ? "; requires grad" : "";
    if (placement === "single") return gradient;
    const tpText = overTp && overTp !== placement && overTp !== "single" ? ` (${overTp} over tp)` : "";
    const elementCount = formatCount(table.elements[slot], "element");
    const ranks = this.findRankRows(slot, side).map((row) => this.part.rank_values.rank[row]);
    if (ranks.length > 1 && new Set(ranks).size === 1)
      return ` in the first of ${ranks.length} pooled calls; ${elementCount} in all${gradient}`;
    return ` on each rank, ${PLACEMENT_DESCRIPTIONS[placement]}${tpText}; ${elementCount}${gradient}`;
  }

  /**
   * Returns row indices of the rank_values table.
   * @param {number} slot
   * @param {Side} side
   */
  findRankRows(slot, side) {
    const values = this.part.rank_values,
      key = slot + this.firstSlot,
      rows = [];
    for (let i = values.slot.indexOf(key); values.slot[i] === key; ++i)
      if (SIDES[values.side[i]] === side) rows.push(i);
    return rows;
  }

  /**
   * @param {number} slot
   * @param {number} maxRanks  per run
   * @returns {HTMLElement}
   */
  renderTable(slot, maxRanks) {
    /** @param {string} classes @param {Child[]} label @param {(statistic: number) => Child} renderCell */
    const renderRow = (classes, label, renderCell) =>
      createElement(
        "tr",
        classes,
        createElement("th", "", ...label),
        ...STATISTICS.map((_, i) => createElement("td", "", renderCell(i))),
      );
    /** @param {Side} side @param {number} i */
    const isKnown = (side, i) => (this.part[side].known[slot] & KNOWN_BITS[i]) !== 0;
    const values = this.part.rank_values,
      table = createElement(
        "table",
        "",
        createElement("tr", "", ...["", ...STATISTICS].map((name) => createElement("th", "", name))),
      );
    for (const side of this.getSides(slot)) {
      table.append(
        renderRow("merged", [this.getSideLabel(side)], (i) =>
          isKnown(side, i) ? formatNumber(this.part[side].stats[4 * slot + i]) : "–",
        ),
      );
      const rows = this.findRankRows(slot, side);
      /** @param {number} row */
      const isBlamed = (row) =>
        side === "target" && this.blamedRanges.some(([a, b]) => values.rank[row] >= a && values.rank[row] <= b);
      const labels = labelRanks(rows.map((row) => values.rank[row]));
      const visibleRows = [...rows].sort((a, b) => Number(isBlamed(b)) - Number(isBlamed(a))).slice(0, maxRanks);
      for (const row of visibleRows.sort((a, b) => a - b)) {
        const label = [
          `${labels[row - rows[0]]} `,
          isBlamed(row) && this.getStatus(slot) === "error" && createMark("error"),
        ];
        // For an integer tensor, or if the max is finite, NaN means that the statistic was not recorded.
        const stats = values.stats.subarray(4 * row, 4 * row + 4),
          mayBeNaN = /float|complex/.test(this.names.dtype[this.part[side].dtype[slot]]) && !Number.isFinite(stats[0]);
        table.append(
          renderRow("rank", label, (i) => (Number.isNaN(stats[i]) && !mayBeNaN ? "–" : formatNumber(stats[i]))),
        );
      }
      if (visibleRows.length === rows.length) continue;
      const showAllButton = createButton(`Show all ${rows.length} rows`, () =>
        table.replaceWith(this.renderTable(slot, Infinity)),
      );
      table.append(renderRow("", [showAllButton], () => ""));
    }
    /** @param {number} i */
    const getDifference = (i) => this.part.slots.difference[4 * slot + i];
    /** @param {(i: number) => number} value */
    const formatIfCompared = (value) => (/** @type {number} */ i) =>
      SIDES.every((side) => isKnown(side, i)) ? formatShort(value(i)) : "–";
    if (this.getSides(slot).length === 2) {
      table.append(
        renderRow("", ["difference"], formatIfCompared(getDifference)),
        renderRow(
          "",
          ["rel. difference"],
          formatIfCompared((i) =>
            getDifference(i) === 0 ? 0 : Math.abs(getDifference(i) / this.part.golden.stats[4 * slot + i]),
          ),
        ),
      );
    }
    return table;
  }
}
