// The Coverage dialog: what was compared and what was not. Each count links to its nodes.
import { createDefinitionList, createElement, createText, getElement, setChildren } from "./dom.js";
import {
  FILTERS,
  createCoverageGroup,
  createSuppressionGroup,
  createUnjudgedGroup,
  createUnmatchedGroup,
  getFilter,
} from "./filters.js";
import { createRowLink, formatCount, formatFraction } from "./format.js";
import {
  createGroupLink,
  createRunRows,
  describeCountScope,
  describeOmissions,
  describeOriginLocation,
  describeStoppedRanks,
  describeTensorComparison,
  formatLayout,
  getOriginName,
} from "./summary.js";
/** @import { Report, Run } from "./data.js" */
/** @import { Child } from "./dom.js" */
/** @import { NodeGroup } from "./filters.js" */
/** @import { ShowGroup } from "./summary.js" */

/** @type {Record<string, string>} */
const COVERED_NOUNS = {
  outputs: "model output",
  weights: "weight",
  gradients: "gradient",
  optimizer_calls: "optimizer call",
  calls: "call",
};

/** @param {string} title @param {Child[][]} items @param {Child[]} note */
function createListSection(title, items, ...note) {
  const nonEmptyItems = items.filter((item) => item.some(Boolean));
  return (
    nonEmptyItems.length > 0 &&
    createElement(
      "section",
      "",
      createElement("h3", "", title),
      note.some(Boolean) && createText("p", "dim", ...note),
      createElement("ul", "", ...nonEmptyItems.map((item) => createText("li", "", ...item))),
    )
  );
}

/** @param {Run} run @returns {Child[]} */
function describeRun(run) {
  const properties = [
    formatLayout(run),
    `rank order ${run.order}`,
    run.inferred.length > 0 && `inferred from the run: ${run.inferred.join(", ")}`,
    run.assumption,
    (run.dialects || []).join(", "),
    `task ${run.task}`,
    `level ${run.level}`,
  ];
  return [createElement("code", "", run.path), createText("p", "dim", properties.filter(Boolean).join("; "))];
}

class Coverage {
  /** @param {Report} report @param {ShowGroup} showGroup */
  constructor(report, showGroup) {
    this.report = report;
    this.summary = report.summary;
    this.showGroup = showGroup;
  }

  /** @param {number} count @param {string} noun @param {NodeGroup} group @param {string} text @returns {Child[]} */
  renderCount(count, noun, group, text) {
    return count > 0 ? [createGroupLink(formatCount(count, noun), group, this.showGroup), text] : [];
  }

  /**
   * @param {string} category
   * @param {string} noun
   * @param {number} comparedCount
   * @param {number} totalCount
   * @returns {Child[]}
   */
  renderFraction(category, noun, comparedCount, totalCount) {
    if (!totalCount) return [];
    /** @param {string} text @param {"judged" | "not_judged"} column @param {string} description */
    const createLink = (text, column, description) =>
      createGroupLink(
        text,
        createCoverageGroup(this.report, column, category, `Nodes with ${noun}s ${description}`),
        this.showGroup,
      );
    return [
      comparedCount > 0
        ? createLink(formatFraction(comparedCount, totalCount, noun), "judged", "that were compared")
        : formatFraction(comparedCount, totalCount, noun),
      " compared",
      comparedCount < totalCount && "; ",
      comparedCount < totalCount &&
        createLink(
          `${(totalCount - comparedCount).toLocaleString("en")} not compared`,
          "not_judged",
          "that were not compared",
        ),
    ];
  }

  renderCompared() {
    const { report, summary } = this,
      { coverage = {}, tensors, gradient_scale: scale = 1 } = summary;
    const side = report.index.covered_side,
      categories = Object.entries(/** @type {Run} */ (summary[side]).coverage || {});
    const guessedFilter = getFilter("Guessed"),
      guessCount = report.entries.reduce((sum, entry) => sum + entry.counts[FILTERS.indexOf(guessedFilter)], 0);
    const comparedSlots = createCoverageGroup(report, "judged", "slots", "Nodes with slots that were compared"),
      comparedTensors = createCoverageGroup(
        report,
        "judged",
        "tensors",
        "Nodes with tensors that were compared element by element or by sketches",
      );
    return createListSection(
      "Compared",
      [
        this.renderCount(summary.slots_judged, "slot", comparedSlots, " compared"),
        ...categories.map(([category, { judged: comparedCount, recorded }]) =>
          this.renderFraction(category, COVERED_NOUNS[category], comparedCount, recorded),
        ),
        this.renderFraction(
          "module_slots",
          "module tensor",
          coverage.module_slots_judged,
          coverage.module_slots_paired,
        ),
        this.renderCount(
          tensors ? tensors.compared : 0,
          "tensor",
          comparedTensors,
          ` compared ${describeTensorComparison(tensors)}`,
        ),
        this.renderCount(guessCount, "node", guessedFilter, " paired heuristically, not by name"),
        [
          scale !== 1 &&
            `The target's gradients are ${scale} times the golden run's, which is expected for these parallel layouts.`,
        ],
      ],
      "A node is one call of a module or an operator. A slot is one of its inputs, weights or outputs. ",
      Boolean(summary.golden) &&
        `Totals count what the ${side} run recorded. Module tensors belong to modules that both runs have.`,
    );
  }

  renderOrigins() {
    const { origins, origin_count: count } = this.summary;
    const isTruncated = count > origins.length;
    return createListSection(
      "Origins of errors",
      origins.map((origin) => [
        createRowLink(origin.row, getOriginName(origin)),
        createText("span", "dim", ` ${describeOriginLocation(this.report, origin)}`),
        createText("p", "", origin.explanation),
      ]),
      isTruncated && `Showing ${origins.length} of `,
      isTruncated && createGroupLink(formatCount(count, "origin"), getFilter("Origins"), this.showGroup),
      isTruncated && ": the first of each module and kind, and at most 20.",
    );
  }

  renderSuppressed() {
    const { names } = this.report;
    return createListSection(
      "Suppressed mismatches",
      Object.entries(this.summary.excuses || {}).map(([reason, count]) => {
        const text = names.reason_text[names.reason.indexOf(reason)];
        return this.renderCount(count, "slot", createSuppressionGroup(this.report, reason), `: ${text}`);
      }),
    );
  }

  renderUnjudged() {
    const { names } = this.report;
    return createListSection(
      "Unjudged: paired, but the recorded data cannot decide",
      Object.entries(this.summary.unjudged).map(([reason, count]) => {
        const text = names.reason_text[names.reason.indexOf(reason)];
        return this.renderCount(count, "node", createUnjudgedGroup(this.report, reason), `: ${text}`);
      }),
    );
  }

  renderUnmatched() {
    const { names } = this.report,
      causes = Object.entries(this.summary.unmatched || {});
    const remainingCount = causes.reduce((remaining, [, count]) => remaining - count, this.summary.nodes.unmatched),
      remainingText = causes.length > 0 ? " without recorded values" : "";
    return createListSection("Unmatched: only one run has the call", [
      ...causes.map(([absence, count]) => {
        const text = names.absence_text[names.absence.indexOf(absence)];
        return this.renderCount(count, "node", createUnmatchedGroup(this.report, absence), `: ${text}`);
      }),
      this.renderCount(remainingCount, "node", createUnmatchedGroup(this.report, ""), remainingText),
    ]);
  }

  /** @returns {Child[]} */
  renderSections() {
    const { report, summary } = this;
    /** @param {string} title @param {string[]} texts */
    const createTextSection = (title, texts) =>
      createListSection(
        title,
        texts.map((text) => [text]),
      );
    return [
      createElement("h3", "", "Runs"),
      createDefinitionList(createRunRows(summary, describeRun)),
      createText("p", "note", `These counts cover ${describeCountScope(report)}. Click a count to show its nodes.`),
      createListSection(
        "Why the result is inconclusive",
        (summary.doubts || []).map(({ why: reason, remedy: suggestedAction }) => [
          reason,
          createText("p", "dim", `Next step: ${suggestedAction}.`),
        ]),
      ),
      this.renderCompared(),
      this.renderOrigins(),
      this.renderSuppressed(),
      this.renderUnjudged(),
      this.renderUnmatched(),
      createTextSection("Ranks that stopped early", describeStoppedRanks(summary)),
      createTextSection("Not compared", [...new Set([...summary.not_compared, ...(summary.left_out || [])])]),
      createTextSection("Settings that differ between the runs", summary.differing_settings || []),
      createTextSection("Config rules that matched nothing", summary.unused_rules || []),
      createTextSection("Omitted from this report", [describeOmissions(report)]),
      createElement("p", "dim", createElement("br", ""), `Generated by rankdiff ${report.index.version}.`),
    ];
  }
}

/** @param {Report} report @param {ShowGroup} showGroup */
export function showCoverage(report, showGroup) {
  setChildren(getElement("coverage-text"), ...new Coverage(report, showGroup).renderSections());
}
