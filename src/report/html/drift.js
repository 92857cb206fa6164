// The Drift and Tokens tables. Each cell has the largest error of a layer or weight, and links to its node.
import { addLineBreaks, createElement, getElement, setChildren } from "./dom.js";
import { formatHash, formatNumber, formatPercent } from "./format.js";
import { fitLogScale, getScaleFraction } from "./log_scale.js";
/** @import { Drift, DriftCell, Index } from "./data.js" */

/**
 * @typedef {{axis: string, format: (value: number, grade: string) => string,
 *   getShade: (value: number) => number}} CellStyle
 */

/** @param {DriftCell} cell @param {CellStyle} style @param {string} weightName */
function renderDriftCell({ value, row, grade }, style, weightName) {
  if (row < 0) return createElement("td", "");
  const text = value === null ? grade : style.format(value, grade);
  const link = Object.assign(createElement("a", "", text), { href: formatHash(row, weightName), title: grade });
  const cell = createElement("td", grade, link);
  cell.style.setProperty("--tint", `${grade === "pass" ? 4 + 56 * style.getShade(value || 0) : 40}%`);
  return cell;
}

/** @param {Index} index */
export function showDriftTables({ drift, tokens }) {
  const isHistory = Boolean(drift?.is_history);
  showTable("drift", drift, {
    axis: "step",
    format: (value, grade) =>
      `${grade === "pass" ? "" : `${grade}: `}${isHistory ? formatNumber(value, 3) : `${formatNumber(value, 2)}×`}`,
    getShade: (ratio) => (isHistory ? 0 : Math.sqrt(Math.min(1, ratio))),
  });
  const errors = (tokens?.lines || []).flatMap(({ cells }) => cells.map(({ value }) => value || 0));
  const scale = fitLogScale(errors, []);
  showTable("tokens", tokens, {
    axis: "position",
    format: (error) => formatPercent(error),
    getShade: (error) => getScaleFraction(scale, error) ** 2,
  });
}

/** @param {string} id @param {Drift | null} drift @param {CellStyle} style */
function showTable(id, drift, style) {
  if (!drift) return;
  const dialog = /** @type {HTMLDialogElement} */ (getElement(id));
  /** @param {string} title @param {Drift["lines"]} lines */
  const renderTableBody = (title, lines) =>
    createElement(
      "tbody",
      "",
      createElement(
        "tr",
        "",
        createElement("th", "", title),
        ...drift.columns.map((steps) => createElement("th", "", steps)),
      ),
      ...lines.map(({ name, cells, is_weight: isWeight }) =>
        createElement(
          "tr",
          "",
          createElement("td", "", createElement("code", "", ...addLineBreaks(name))),
          ...cells.map((cell) => renderDriftCell(cell, style, isWeight ? name : "")),
        ),
      ),
    );
  const layers = drift.lines.filter((line) => !line.is_weight),
    weights = drift.lines.filter((line) => line.is_weight);
  const weightsTitle =
    weights.length < drift.weights
      ? `The ${weights.length} of ${drift.weights} weights ${drift.is_history ? "and gradients that vary most" : "with the largest errors"}`
      : "Weights";
  for (const caption of dialog.querySelectorAll("p"))
    caption.hidden = "history" in caption.dataset !== drift.is_history;
  const table = getElement(`${id}-table`);
  setChildren(
    table,
    renderTableBody(`${drift.is_history ? "Totals" : "Layers"}, by ${style.axis}`, layers),
    weights.length > 0 && renderTableBody(`${weightsTitle}, by ${style.axis}`, weights),
  );
  table.onclick = (event) => event.target instanceof HTMLAnchorElement && dialog.close();
  Object.assign(getElement(`open-${id}`), { hidden: false, onclick: () => dialog.showModal() });
}
