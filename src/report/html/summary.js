// The verdict, the runs and the notices at the top of the page.
import {
  addLineBreaks,
  createButton,
  createDefinitionList,
  createElement,
  createText,
  getElement,
  setChildren,
} from "./dom.js";
import { FILTERS, createStatusGroup, getFilter } from "./filters.js";
import {
  MARKS,
  createMark,
  createRowLink,
  createTag,
  describeMicroStep,
  describeRanks,
  formatCount,
  formatFraction,
  formatRanks,
} from "./format.js";
/** @import { ErrorOrigin, Report, Run, Summary } from "./data.js" */
/** @import { Child } from "./dom.js" */
/** @import { NodeGroup } from "./filters.js" */

/** @typedef {(group: NodeGroup) => void} ShowGroup */

/** @type {Record<string, string>} */
const LEGEND_LABELS = { inherited: "inherited error" };
const GRADE_DESCRIPTIONS = {
  origin: "The inputs match but the output does not: the error starts in this call",
  inherited: "An error that was propagated from an input, or from a call inside the module",
  warning: "A suspicious difference that is not certain to be an error",
  pass: "The difference is within the round-off tolerance. In the heat map, darker cells are closer to the tolerance",
  unjudged: "Both runs have this call, but the recorded data cannot show whether they agree",
  unmatched: "Only one run has this call",
  overflow: "An input or output has NaN or Inf values, or the output norm is 100 times the input norm",
  guessed: "Paired heuristically by weights, values, data flow or order, not by name or by --layer-mapping",
};

/** @param {string} text @param {NodeGroup} group @param {ShowGroup} showGroup */
export function createGroupLink(text, group, showGroup) {
  const link = createButton(text, () => showGroup(group));
  link.dataset.group = group.id;
  return Object.assign(link, { className: "link", title: "Show these nodes" });
}

/** @param {number[]} steps */
function describeSteps(steps) {
  return `step${steps.length === 1 ? "" : "s"} ${formatRanks(steps)}`;
}

/** @param {Report} report */
export function describeCountScope({ entries, summary }) {
  const steps = describeSteps(summary.steps);
  return `all ${entries.some((entry) => entry.replicas !== "0") ? "replicas and " : ""}micro-steps of ${steps}`;
}

/**
 * The path of a child of a root Sequential is only a number, so it gets a noun.
 * @param {ErrorOrigin} origin
 */
export function getOriginName({ module, node }) {
  return /^\d+$/.test(module) ? `module ${module}` : module || node;
}

/** @param {Report} report @param {ErrorOrigin} origin */
export function describeOriginLocation(report, origin) {
  const pass = origin.micro_step >= 0 && `${origin.direction} pass`;
  return [describeMicroStep(origin, report.hasReplicas), pass, describeRanks(formatRanks(origin.ranks))]
    .filter(Boolean)
    .join(", ");
}

/** @param {string} text */
function capitalize(text) {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

/** @param {Summary} summary */
function describeAssumptions({ target, golden }) {
  return Object.entries(golden ? { "target run": target, "golden run": golden } : { run: target })
    .filter(([, run]) => run.assumption)
    .map(([label, run]) => `In the ${label}: ${run.assumption}`);
}

/** @param {Summary} summary */
function formatHeadline(summary) {
  if (summary.headline) return capitalize(summary.headline);
  if (summary.verdict === "incomplete") return "No error was found, but a rank stopped early";
  if (summary.slots_judged === 0) return "Only the call structure was compared, and no values";
  if (summary.nodes.warning > 0) return `No errors, but ${formatCount(summary.nodes.warning, "warning")}`;
  return summary.golden ? "All compared values agree within round-off" : "The run passes all consistency checks";
}

/** @param {Summary["tensors"]} tensors */
export function describeTensorComparison({ compared = 0, by_sketches: sketchCount = 0 } = {}) {
  if (sketchCount === 0) return "element by element";
  if (sketchCount === compared) return "by sketches";
  const fullCount = compared - sketchCount;
  return `by sketches (${sketchCount.toLocaleString("en")}) or element by element (${fullCount.toLocaleString("en")})`;
}

/** @param {Summary} summary */
function describeCoverage({ coverage, tensors, steps, slots_judged: slots }) {
  return (
    [
      `Compared ${formatCount(slots, "slot")} (inputs, weights and outputs) in ${describeSteps(steps)}`,
      coverage &&
        coverage.module_slots_paired > 0 &&
        `${formatFraction(coverage.module_slots_judged, coverage.module_slots_paired, "tensor")} of matched modules`,
      tensors &&
        tensors.compared > 0 &&
        `${formatCount(tensors.compared, "tensor")} ${describeTensorComparison(tensors)}`,
    ]
      .filter(Boolean)
      .join("; ") + "."
  );
}

/** @param {Report} report @param {ShowGroup} showGroup @returns {Child[]} */
function renderVerdict(report, showGroup) {
  const { summary } = report,
    [first] = summary.origins,
    badge = createElement("span", "badge", summary.verdict.toUpperCase());
  if (!first) {
    const [inconclusiveReason] = summary.doubts || [];
    const [headline, ...clauses] = formatHeadline(summary).split("; ");
    return [
      createElement("h1", "", badge, summary.verdict !== "diverged" && createText("span", "headline", headline)),
      clauses.length > 0 && createText("p", "", `${capitalize(clauses.join("; "))}.`),
      inconclusiveReason && createText("p", "", `Next step: ${inconclusiveReason.remedy}.`),
      createText("p", "dim", describeCoverage(summary)),
    ];
  }
  const title = Object.assign(createRowLink(first.row, getOriginName(first)), {
    title: "Go to the first divergence (f)",
  });
  return [
    createElement("h1", "", badge, title, createTag("origin", first.kind.replace(/_/g, " "))),
    createText("p", "", ...addLineBreaks(first.explanation)),
    createText(
      "p",
      "dim",
      `First seen in ${describeOriginLocation(report, first)}`,
      first.side === "golden" && " of the golden run",
      Boolean(first.module) &&
        !first.node.includes(first.module) &&
        createElement("span", "", ", in ", createElement("code", "", first.node)),
      first.source &&
        createElement(
          "span",
          "",
          ", at ",
          Object.assign(createElement("code", "", first.source.split("/").slice(-2).join("/")), {
            title: first.source,
          }),
        ),
      summary.origin_count > 1 && "; ",
      summary.origin_count > 1 &&
        createGroupLink(
          `${formatCount(summary.origin_count, "error origin")} in total`,
          getFilter("Origins"),
          showGroup,
        ),
    ),
  ];
}

/** @param {Summary} summary @param {(run: Run) => Child[]} describe @returns {[Child, ...Child[]][]} */
export function createRunRows({ target, golden, baseline }, describe) {
  const runs = Object.entries(golden ? { target, golden, baseline } : { run: target });
  return runs.map(([label, run]) => [label, run ? createElement("span", "", ...describe(run)) : false]);
}

/** @param {Run} run */
export function formatLayout({ layout }) {
  const axes = Object.entries(layout)
    .filter(([axis, size]) => axis !== "ranks" && size > 1)
    .map((entry) => entry.join(" "));
  return formatCount(layout.ranks, "rank") + (axes.length > 0 ? `: ${axes.join(", ")}` : "");
}

/** @param {Run} run */
function getRunName(run) {
  return (/[^/]+(\/step\d+)?(\/(rank|proc)\d*)?(?=\/*$)/.exec(run.path) || [run.path])[0];
}

/** @param {Report} report */
export function describeOmissions(report) {
  const { entries, index } = report,
    treeCount = entries.filter((entry) => entry.part >= 0).length,
    slots = report.countIncludedSlots();
  if (treeCount === entries.length && slots === index.slot_count) return "";
  return (
    `To limit its size to about ${index.megabytes} MB, this report includes the call trees of ` +
    `${formatFraction(treeCount, entries.length, "micro-step")} ` +
    `and ${formatFraction(slots, index.slot_count, "slot")}. The verdict and the counts cover the whole result. ` +
    "To include more, export with a larger --html-size."
  );
}

/** @param {Summary} summary */
export function describeStoppedRanks(summary) {
  /** @type {Map<string, number[]>} */
  const groups = new Map();
  for (const { side, step, rank, last_call: call } of summary.stopped_early) {
    const progress = call ? `the last recorded call is ${call}` : "no call was recorded";
    const key = `of the ${side} run, in step ${step}: ${progress}`;
    groups.set(key, [...(groups.get(key) || []), rank]);
  }
  return [...groups].map(([text, ranks]) => `${describeRanks(formatRanks(ranks))} ${text}`);
}

/** @param {number} count @param {string} status */
function formatStatusCount(count, status) {
  if (status === "error" || status === "warning") return formatCount(count, status);
  return `${count.toLocaleString("en")} ${status === "pass" ? "passed" : status}`;
}

/** @param {Report} report @param {ShowGroup} showGroup */
export function showSummary(report, showGroup) {
  const { summary } = report;
  const goldenText = summary.golden ? ` vs. ${getRunName(summary.golden)}` : "";
  document.title = `${summary.verdict}: ${getRunName(summary.target)}${goldenText}`;
  /** @type {HTMLElement} */ (document.querySelector("header")).className = summary.verdict;
  setChildren(getElement("verdict"), ...renderVerdict(report, showGroup));
  const counts = Object.entries(summary.nodes)
    .filter(([, count]) => count > 0)
    .map(([status, count]) => {
      const group = FILTERS.find(({ grade }) => grade === status) || createStatusGroup(status);
      return createElement(
        "span",
        "nowrap",
        createMark(status),
        createGroupLink(formatStatusCount(count, status), group, showGroup),
      );
    });
  setChildren(
    getElement("runs"),
    createDefinitionList([
      ...createRunRows(summary, (run) => [
        Object.assign(createElement("b", "run", getRunName(run)), { title: run.path }),
        createText("span", "dim", ` ${formatLayout(run)}`),
      ]),
      [
        "nodes",
        createElement("span", "counts", ...counts, createText("span", "dim", `in ${describeCountScope(report)}`)),
      ],
    ]),
  );
  /** @param {string} title @param {string[]} items */
  const renderNotice = (title, [first, ...rest]) =>
    Boolean(first) &&
    createText(
      "p",
      "",
      createTag("warning", title),
      ` ${first}`,
      rest.length > 0 && ` (and ${rest.length} more: see Coverage)`,
    );
  setChildren(
    getElement("notices"),
    renderNotice("Assumed layout", describeAssumptions(summary)),
    renderNotice("Stopped early", describeStoppedRanks(summary)),
    renderNotice("Not compared", summary.not_compared),
    renderNotice("Partial report", [describeOmissions(report)]),
  );
  if (!summary.golden) setChildren(getElement("plot-title"), "Largest output magnitude by depth");
  getElement("normalize").hidden = !summary.golden;
  setChildren(
    getElement("legend"),
    ...["pass", "warning", "inherited", "origin"].map((grade) =>
      createElement(
        "span",
        "",
        createElement("span", `mark ${grade}`, grade === "pass" ? "•" : MARKS[grade]),
        LEGEND_LABELS[grade] || grade,
      ),
    ),
    createElement("span", "", createElement("span", "swatch line"), "layer outputs"),
    Boolean(summary.golden) && createElement("span", "", createElement("span", "swatch"), "tolerance"),
  );
  setChildren(
    getElement("marks"),
    ...Object.entries(GRADE_DESCRIPTIONS).flatMap(([grade, description]) => [
      createElement("dt", "", createTag(grade)),
      createElement("dd", "", description),
    ]),
  );
}
