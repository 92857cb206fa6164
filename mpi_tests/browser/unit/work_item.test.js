import assert from "node:assert/strict";
import test from "node:test";
import { findOrigin } from "../../../src/report/html/origins.js";
import { WorkItem } from "../../../src/report/html/work_item.js";

const FIRST_ROW = 100;

/** `nodes` lists [module, index of the parent or -1, cause] in preorder. A node without a cause passes. */
function createWorkItem(nodes, origins = []) {
  const names = { status: ["pass", "error"], cause: ["", "origin", "inherited"], node_kind: ["module"] };
  const report = { names, texts: nodes.map(([module]) => module), summary: { origins } };
  return new WorkItem(
    report,
    { part: 0, first_row: FIRST_ROW, rows: nodes.length },
    {
      nodes: {
        module: nodes.map((_, index) => index),
        kind: nodes.map(() => 0),
        parent: nodes.map(([, parent]) => (parent < 0 ? -1 : FIRST_ROW + parent)),
        status: nodes.map(([, , cause]) => Number(Boolean(cause))),
        cause: nodes.map(([, , cause = ""]) => names.cause.indexOf(cause)),
      },
    },
  );
}

const MODEL = [
  ["model", -1, "inherited"],
  ["a", 0],
  ["b", 0, "origin"],
  ["b.inner", 2, "inherited"],
  ["c", 0, "inherited"],
  ["c.inner", 4, "inherited"],
];

test("a module executes after its children", () => {
  assert.deepEqual(createWorkItem(MODEL).getExecutionOrder(), [1, 3, 2, 5, 4, 0]);
});

test("the origin precedes all errors that derive from it", () => {
  const workItem = createWorkItem(MODEL);
  assert.deepEqual(
    [0, 2, 3, 4, 5].sort((a, b) => workItem.compareCausally(a, b)),
    [2, 3, 5, 4, 0],
  );
});

test("an inherited error finds the origin inside it or before it", () => {
  for (const node of [0, 3, 5]) assert.equal(findOrigin(createWorkItem(MODEL), node).row, FIRST_ROW + 2);
});

test("a micro-step without an origin falls back to the first divergence", () => {
  const nodes = [["model", -1, "inherited"]];
  assert.equal(findOrigin(createWorkItem(nodes, [{ row: 7, module: "a" }]), 0).row, 7);
  assert.equal(findOrigin(createWorkItem(nodes), 0), undefined);
});
