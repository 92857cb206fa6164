import assert from "node:assert/strict";
import test from "node:test";
import { matchesSlotName, parseSearch } from "../../../src/report/html/search.js";
import { getWeightName, selectSlot } from "../../../src/report/html/slot_selection.js";

const createSlot = (fields) => ({ status: "pass", errorRatio: NaN, hasRankRows: false, isNonFinite: false, ...fields });
const rejectAll = () => false;

test("the worst status is selected, then the largest error, then the last slot", () => {
  assert.equal(selectSlot([{ status: "error" }, { errorRatio: 0.9 }].map(createSlot), rejectAll, false), 0);
  assert.equal(selectSlot([{ errorRatio: Infinity }, { errorRatio: 0.9 }].map(createSlot), rejectAll, false), 0);
  assert.equal(selectSlot([{}, {}].map(createSlot), rejectAll, false), 1);
});

test("a requested slot is selected although another is worse", () => {
  const slots = [{ name: "parameters.bias" }, { status: "error" }].map(createSlot);
  assert.equal(
    selectSlot(slots, ({ name }) => name === "parameters.bias", false),
    0,
  );
});

test("only a communication prefers the slot whose ranks differ", () => {
  const slots = [{ hasRankRows: true }, {}].map(createSlot);
  assert.equal(selectSlot(slots, rejectAll, true), 0);
  assert.equal(selectSlot(slots, rejectAll, false), 1);
});

test("a weight's name joins its module and its parameter", () => {
  assert.equal(getWeightName("a.fc", "parameters.bias"), "a.fc.bias");
  assert.equal(getWeightName("", "parameters.bias"), "bias");
  assert.equal(getWeightName("a.fc", "input.0"), "");
});

test("a search term matches whole trailing components of a slot's name", () => {
  const matches = (text, slotName) => matchesSlotName(parseSearch(text)[0], "layers.3.fc", slotName);
  for (const text of ["BIAS", "parameters.bias", "3.fc.bias"]) assert.ok(matches(text, "parameters.bias"), text);
  for (const text of ["ias", "parameters", "2.fc.bias"]) assert.ok(!matches(text, "parameters.bias"), text);
  assert.ok(matches("input.0", "input.0") && !matches("0", "input.0"));
});
