// Formats numbers, ranks, statuses and micro-steps.
import { createElement } from "./dom.js";
/** @import { ErrorOrigin, WorkItemEntry } from "./data.js" */
/** @import { Child } from "./dom.js" */

/**
 * Each status has its own symbol, so that none is distinguished only by color.
 * @type {Record<string, string>}
 */
export const MARKS = {
  origin: "◆",
  inherited: "✕",
  error: "✕",
  warning: "▲",
  pass: "✓",
  unjudged: "○",
  unmatched: "∅",
  overflow: "∞",
  guessed: "≈",
};

/** @param {string} grade */
export function createMark(grade) {
  return Object.assign(createElement("span", `mark ${grade}`, MARKS[grade]), { title: grade });
}

/** @param {string} grade @param {string} text */
export function createTag(grade, text = grade) {
  return createElement("span", `tag ${grade}`, `${MARKS[grade]} ${text}`);
}

/**
 * @param {number} row  of the nodes table
 * @param {Child[]} children
 */
export function createRowLink(row, ...children) {
  return Object.assign(createElement("a", "", ...children), { href: formatHash(row) });
}

/**
 * Formats `value` in scientific notation with two significant digits.
 * @param {number} value
 */
export function formatShort(value) {
  return value === 0 ? "0" : value.toExponential(1).replace("e+", "e").replace("Infinity", "Inf");
}

/** @param {number} value */
export function formatNumber(value, digits = 7) {
  if (!Number.isFinite(value) || value === 0) return formatShort(value);
  const rounded = Number(value.toPrecision(digits));
  return Math.abs(rounded) < 1e-3 || Math.abs(rounded) >= 1e7 ? rounded.toExponential() : String(rounded);
}

/**
 * Returns a URL fragment that names a row, and optionally the weight whose slot to expand.
 * @param {number} row
 */
export function formatHash(row, weightName = "") {
  return `#${row}${weightName && `/${encodeURIComponent(weightName)}`}`;
}

/**
 * The inverse of formatHash. The row is -1 if `hash` is malformed.
 * @param {string} hash
 */
export function parseHash(hash) {
  const [, row = -1, weightName = ""] = /^#(\d+)(?:\/(.+))?$/.exec(hash) || [];
  try {
    return { row: Number(row), weightName: decodeURIComponent(weightName) };
  } catch {
    return { row: -1, weightName: "" };
  }
}

/** @param {number} fraction */
export function formatPercent(fraction, digits = 2) {
  return `${formatNumber(100 * fraction, digits)}%`;
}

/** @param {number} count @param {string} noun */
export function formatCount(count, noun, plural = `${noun}s`) {
  return `${count.toLocaleString("en")} ${count === 1 ? noun : plural}`;
}

/** @param {number} part @param {number} total @param {string} noun */
export function formatFraction(part, total, noun) {
  return `${part.toLocaleString("en")} of ${formatCount(total, noun)}`;
}

/**
 * Returns `error`, or NaN if it did not determine the status. For example, a missing reduction can have a small error,
 * which would be misleading next to its status.
 * @param {string} status @param {number} error @param {number} tolerance
 */
export function getDisplayedError(status, error, tolerance) {
  return status === "pass" || status === "warning" || (status === "error" && !(error <= tolerance)) ? error : NaN;
}

/** @param {number} error @param {number} tolerance */
export function formatErrorRatio(error, tolerance) {
  if (Number.isNaN(error)) return "";
  if (!(tolerance > 0)) return formatShort(error);
  const ratio = error / tolerance;
  const ratioText = ratio > 0 && Number.isFinite(ratio) ? `, ${formatNumber(ratio, 2)} times` : ", against";
  return `${formatShort(error)}${ratioText} the tolerance of ${formatShort(tolerance)}`;
}

/**
 * @param {string} text  as in "0-3,8"
 * @returns {[number, number][]} the first and last rank of each range
 */
export function parseRanks(text) {
  return text
    .split(",")
    .filter(Boolean)
    .map((range) => {
      const bounds = range.split("-").map(Number);
      return [bounds[0], bounds[bounds.length - 1]];
    });
}

/** @param {number[]} ranks */
export function formatRanks(ranks) {
  /** @type {number[][]} */
  const ranges = [];
  for (const rank of [...new Set(ranks)].sort((a, b) => a - b)) {
    const last = ranges[ranges.length - 1];
    if (last && last[last.length - 1] === rank - 1) last[1] = rank;
    else ranges.push([rank]);
  }
  return ranges.map((range) => range.join("-")).join(",");
}

/**
 * Returns a label for each row of statistics. A rank has several rows if its calls are pooled.
 * @param {number[]} ranks
 */
export function labelRanks(ranks) {
  const hasPooledCalls = new Set(ranks).size < ranks.length;
  /** @type {Record<number, number>} */
  const callCounts = {};
  return ranks.map((rank) => {
    callCounts[rank] = (callCounts[rank] || 0) + 1;
    return `rank ${rank}${hasPooledCalls ? `, call ${callCounts[rank]}` : ""}`;
  });
}

/** @param {string} ranks */
export function describeRanks(ranks) {
  return ranks && `rank${/[-,]/.test(ranks) ? "s" : ""} ${ranks}`;
}

/** @param {WorkItemEntry | ErrorOrigin} entry @param {boolean} hasReplicas */
export function describeMicroStep(entry, hasReplicas) {
  const microStep = entry.micro_step < 0 ? "after the last backward pass" : `micro-step ${entry.micro_step}`;
  const replicas = "replicas" in entry ? entry.replicas : String(entry.replica);
  const replica = hasReplicas ? `replica${/[-,]/.test(replicas) ? "s" : ""} ${replicas}, ` : "";
  return `step ${entry.step}, ${replica}${microStep}`;
}
