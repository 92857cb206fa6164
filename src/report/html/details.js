// The details panel of the selected node.
import { renderCommunication } from "./communication.js";
import { addLineBreaks, createDefinitionList, createElement, createText } from "./dom.js";
import { createRowLink, createTag, describeMicroStep, describeRanks, formatErrorRatio } from "./format.js";
import { findOrigin } from "./origins.js";
/** @import { SlotPredicate } from "./slot_selection.js" */
import { SlotList } from "./slots.js";
/** @import { ErrorOrigin, Side } from "./data.js" */
/** @import { Child } from "./dom.js" */
/** @import { Mapping } from "./mapping.js" */
/** @import { WorkItem } from "./work_item.js" */

const STACK_FRAME = /^File (.*), line (\d+), in ([^,]*),?\s*(.*)$/;

/** @param {string} stack @param {string} source  the file and line to highlight */
function renderStack(stack, source) {
  return createElement(
    "ol",
    "stack",
    ...stack
      .split("\n")
      .filter(Boolean)
      .map((frame) => {
        const [, file, line, caller, code] = STACK_FRAME.exec(frame) || [];
        if (!file) return createElement("li", "", frame);
        const nameStart = file.lastIndexOf("/") + 1;
        return createElement(
          "li",
          `${file}:${line}` === source ? "caller" : "",
          createElement("span", "dim", file.slice(0, nameStart)),
          `${file.slice(nameStart)}:${line} `,
          createElement("b", "", caller),
          code !== "..." && code && createElement("pre", "", code),
        );
      }),
  );
}

/**
 * Renders the call stack, and the golden run's stack, collapsed, if it differs.
 * @param {WorkItem} workItem
 * @param {number} node
 */
function renderStacks(workItem, node) {
  const primaryStack = workItem.getSideText(node, workItem.getPrimarySide(node), "stack"),
    golden = workItem.getSideText(node, "golden", "stack");
  return (
    primaryStack &&
    createElement(
      "div",
      "",
      renderStack(primaryStack, workItem.getText(node, "source")),
      golden !== primaryStack &&
        golden &&
        createElement(
          "details",
          "",
          createElement("summary", "", "Call stack in the golden run"),
          renderStack(golden, ""),
        ),
    )
  );
}

/** @param {WorkItem} workItem @param {number} node @param {Side} side @returns {[Child, ...Child[]]} */
function createSideRow(workItem, node, side) {
  const label = workItem.report.summary.golden ? side : "run";
  if (!workItem.hasSide(node, side)) return [label, "does not make this call"];
  const name = side === "target" ? workItem.getRecordedName(node) : workItem.getName(node, side),
    overflow = workItem.getOverflowLevel(node, side);
  const alias =
    name &&
    name !== workItem.getName(node) &&
    createElement("span", "dim", ", recorded as ", createElement("code", "", ...addLineBreaks(name)));
  return [
    label,
    describeRanks(workItem.getSideText(node, side, "ranks")),
    alias,
    overflow && createElement("p", "", createTag("warning", `overflow level ${overflow}`)),
  ];
}

/**
 * @param {WorkItem} workItem
 * @param {number} node
 * @param {(list: SlotList) => Child[]} renderCards
 */
async function renderSlots(workItem, node, renderCards) {
  const first = workItem.nodes.first_slot[node],
    count = workItem.nodes.slot_count[node],
    chunk = workItem.report.findSlotChunk(first, count);
  if (count === 0) return false;
  if (!chunk) {
    return createElement(
      "p",
      "note",
      "This node's values were omitted to limit the report's size. To print them, run: ",
      createElement("code", "", `rankdiff show RESULT.h5 '#${workItem.entry.first_row + node}'`),
    );
  }
  const part = await workItem.report.loadPart(chunk.part);
  const list = new SlotList(workItem, node, part, chunk.first_slot);
  return createElement("div", "", ...renderCards(list));
}

/**
 * Renders the first mismatching value of a module when that value is the input of a child call.
 * @param {WorkItem} workItem @param {number} row  of the child
 * @param {string} slot
 */
function renderChildInput(workItem, row, slot) {
  const child = row - workItem.entry.first_row;
  return renderSlots(workItem, child, (list) => [
    createElement(
      "p",
      "",
      "This module produces the following input of ",
      createRowLink(row, ...addLineBreaks(workItem.getName(child))),
      ":",
    ),
    list.renderCard(list.findPrimarySlot(({ name }) => name === slot, false).slot, true),
  ]);
}

/** @param {WorkItem} workItem @param {number} node @returns {[Child, ...Child[]]} */
function createPairingRow(workItem, node) {
  const basis = workItem.report.names.basis_text[workItem.nodes.basis[node]];
  return workItem.isGuessed(node) ? ["paired", createTag("guessed"), ` ${basis}`] : ["paired", basis];
}

/** @param {WorkItem} workItem @param {number} node @param {ErrorOrigin | undefined} origin */
function describeExecutionPoint(workItem, node, origin) {
  const { entry, report } = workItem,
    text = `${describeMicroStep(entry, report.hasReplicas)}, ${workItem.getDirection(node)} pass`;
  if (entry.replicas === String(entry.replica)) return text;
  return `${text}. These replicas are compared together${origin ? `; the error is in replica ${origin.replica}` : ""}`;
}

/** @param {WorkItem} workItem @param {number} node @returns {[Child, ...Child[]]} */
function createOriginRow(workItem, node) {
  const origin =
    (workItem.getGrade(node) === "inherited" || workItem.sendsNonFinite(node)) && findOrigin(workItem, node);
  if (!origin) return ["origin", false];
  const link = Object.assign(createRowLink(origin.row, ...addLineBreaks(origin.name)), { id: "origin-link" });
  return ["origin", link, createElement("span", "dim", `, ${origin.relation}`)];
}

/**
 * @param {WorkItem} workItem @param {number} node @param {Mapping} mapping
 * @param {SlotPredicate} isRequested  accepts the slots that the user's link or search is about
 * @returns {Promise<Child[]>}
 */
export async function renderNodeDetails(workItem, node, mapping, isRequested) {
  const { report, entry } = workItem,
    row = entry.first_row + node,
    grade = workItem.getGrade(node),
    parent = workItem.getParent(node);
  const originIndex = report.summary.origins.findIndex((item) => item.row === row),
    origin = originIndex < 0 ? undefined : report.summary.origins[originIndex];
  const blamedRow = origin ? report.index.blamed_rows[originIndex] : row,
    blamedSlot = origin ? origin.slot : "";
  const step = await report.loadStep(entry.step),
    communication = step ? renderCommunication(workItem, node, step.links) : false;
  const [blamedInput, slots] = await Promise.all([
    blamedRow !== row && renderChildInput(workItem, blamedRow, blamedSlot),
    renderSlots(workItem, node, (list) => {
      const hasRequest = list.slots.some((slot) => isRequested(list.summarizeSlot(slot)));
      if (blamedRow !== row && !hasRequest) return list.slots.map((slot) => list.renderCard(slot, false));
      const primary = list.findPrimarySlot(
        hasRequest ? isRequested : ({ name }) => name === blamedSlot,
        Boolean(communication),
      );
      // A notable slot comes first, so that its ranks are visible without scrolling.
      const order = primary.isNotable ? new Set([primary.slot, ...list.slots]) : list.slots;
      return [...order].map((slot) => list.renderCard(slot, slot === primary.slot));
    }),
  ]);
  /** @param {string} column */
  const code = (column) =>
    workItem.getText(node, column) && createElement("code", "", ...addLineBreaks(workItem.getText(node, column)));
  /** @param {string} title @param {Child} body */
  const createSection = (title, body) => body && createElement("section", "", createElement("h3", "", title), body);
  // For a guessed pair this section follows the slots, which show whether the guess is right.
  const pairing = createSection("Pair modules manually", mapping.renderPanel(workItem, node));
  const pairingRows = [
      createPairingRow(workItem, node),
      ...report.sides.map((side) => createSideRow(workItem, node, side)),
    ],
    isPairingFirst = workItem.isGuessed(node) || grade === "unmatched";
  return [
    createElement(
      "div",
      "heading",
      createElement("h2", "", ...addLineBreaks(workItem.getName(node))),
      createTag(grade),
      ` ${workItem.getReason(node)} `,
      createElement("span", "dim nowrap", `#${row}`),
    ),
    origin && originIndex > 0 ? createText("p", "explanation origin", ...addLineBreaks(origin.explanation)) : false,
    createDefinitionList([
      ["error", formatErrorRatio(workItem.getError(node), workItem.nodes.tolerance[node])],
      ["mismatch on", report.summary.target.layout.ranks > 1 && describeRanks(workItem.getText(node, "blamed_ranks"))],
      createOriginRow(workItem, node),
      ...(isPairingFirst ? pairingRows : []),
    ]),
    !workItem.isGuessed(node) && pairing,
    createSection("Mismatching value", blamedInput),
    createSection("Inputs, weights and outputs", slots),
    workItem.isGuessed(node) && pairing,
    createSection("Communication", communication),
    createSection(
      "Location",
      createDefinitionList([
        ...(isPairingFirst ? [] : pairingRows),
        ["when", describeExecutionPoint(workItem, node, origin)],
        ["module", code("module")],
        ["parent", parent >= 0 && createRowLink(entry.first_row + parent, ...addLineBreaks(workItem.getName(parent)))],
        ["source", code("source")],
      ]),
    ),
    createSection("Call stack", renderStacks(workItem, node)),
  ];
}
