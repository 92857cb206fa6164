// The metrics of a slot that was compared element by element, or by sketches.
import { createDefinitionList, createElement } from "./dom.js";
import { createMark, formatNumber, formatPercent } from "./format.js";
/** @import { Report, Table } from "./data.js" */

const TENSOR_METRICS = {
  relative_l2: "relative L2",
  cosine: "cosine similarity",
  euclidean_distance: "L2 distance",
  rmse: "RMSE",
  max_absolute_error: "max abs. error",
  max_relative_error: "max rel. error",
  mare: "MARE",
  mere: "MERE",
  one_thousandth_ratio: "fraction within 0.1%",
  five_thousandths_ratio: "fraction within 0.5%",
  baseline_relative_l2: "baseline rel. L2",
  baseline_rmse: "baseline RMSE",
  baseline_mare: "baseline MARE",
  baseline_mere: "baseline MERE",
};

/** @type {Record<string, string>} */
const LIMIT_SOURCES = {
  inputs: "the errors of this call's inputs, and its own round-off",
  peers: "the same module in other layers",
  baseline: "the baseline run",
  rule: "a rule in the config",
};

/**
 * Renders the three tests of a native trace's tensor, or nothing if they were not made.
 * @param {Table} tensors @param {number} slot @param {Report} report
 */
export function renderTests(tensors, slot, { names }) {
  const row = tensors.slot.indexOf(slot),
    source = row >= 0 && names.limit_source[tensors.limit_source[row]];
  if (!source) return false;
  const standardError = tensors.slope_error[row] > 0 ? ` ± ${formatPercent(tensors.slope_error[row])}` : "";
  /** @param {string} label @param {string} valueColumn @param {string} limitColumn */
  const renderTest = (label, valueColumn, limitColumn, suffix = "") => {
    const value = tensors[valueColumn][row],
      limit = tensors[limitColumn][row];
    return (
      !Number.isNaN(value) &&
      createElement(
        "tr",
        "",
        createElement("th", "", label),
        createElement("td", "", formatPercent(value, 3) + suffix),
        createElement("td", "", Number.isNaN(limit) ? "not tested" : formatPercent(limit, 3)),
        createElement("td", "", !Number.isNaN(limit) && createMark(Math.abs(value) <= limit ? "pass" : "error")),
      )
    );
  };
  return createElement(
    "div",
    "tests",
    createElement(
      "table",
      "",
      createElement("tr", "", ...["test", "measured", "limit", ""].map((name) => createElement("th", "", name))),
      renderTest("relative L2 error", "relative_l2", "l2_limit"),
      renderTest("slope (scale − 1)", "slope", "slope_limit", standardError),
      renderTest("worst row", "worst_row_error", "row_limit"),
    ),
    createElement("p", "dim", `The limits come from ${LIMIT_SOURCES[source] || source}.`),
  );
}

/** @param {Table} tensors @param {number} slot @param {string[]} texts */
export function renderTensorMetrics(tensors, slot, texts) {
  const row = tensors.slot.indexOf(slot);
  if (row < 0) return false;
  const getValue = (/** @type {string} */ column) => tensors[column][row];
  const formatOutcome = (/** @type {string} */ column) => ["", "fails", "passes"][getValue(column)];
  const grid = createDefinitionList(
    Object.entries(TENSOR_METRICS).map(([column, label]) => [
      label,
      !Number.isNaN(getValue(column)) &&
        createElement("code", "nowrap", formatNumber(getValue(column), column === "cosine" ? 9 : 4)),
    ]),
  );
  grid.className = "metrics";
  const isEstimate = [false, false, true][getValue("is_estimate")];
  // Results in format 1 have only the flat index.
  const coordinates =
    texts[getValue("worst_place")] || (getValue("worst_index") >= 0 && `flat index ${getValue("worst_index")}`);
  const locationText = `, at ${coordinates}${getValue("worst_rank") >= 0 ? `, on rank ${getValue("worst_rank")}` : ""}`;
  const smallValueCount = `${getValue("small_value_errors")} of ${getValue("small_values")}`;
  const smallValueText = `: ${smallValueCount} near-zero elements exceed the tolerance`;
  return createElement(
    "div",
    "",
    isEstimate &&
      createElement(
        "p",
        "dim estimate",
        "These metrics are estimated from sketches (random projections), not from full tensors.",
      ),
    grid,
    createDefinitionList([
      isEstimate
        ? [
            "worst row",
            coordinates && `relative error of ${formatPercent(getValue("worst_row_error"), 3)}`,
            locationText,
          ]
        : [
            "worst element",
            coordinates &&
              `target ${formatNumber(getValue("worst_target"))}, golden ${formatNumber(getValue("worst_golden"))}`,
            locationText,
          ],
      ["dual benchmark", formatOutcome("dual_benchmark_passes")],
      [
        "small-value rule",
        formatOutcome("small_values_pass"),
        smallValueText,
        ` (${getValue("baseline_small_value_errors")} in the baseline)`,
      ],
    ]),
  );
}
