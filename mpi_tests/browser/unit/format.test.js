import assert from "node:assert/strict";
import test from "node:test";
import {
  formatHash,
  formatNumber,
  formatRanks,
  getDisplayedError,
  labelRanks,
  parseHash,
  parseRanks,
} from "../../../src/report/html/format.js";

test("ranks are formatted and parsed as ranges", () => {
  assert.equal(formatRanks([10, 2, 0, 1, 2, 8]), "0-2,8,10");
  assert.deepEqual(parseRanks("0-2,8"), [
    [0, 2],
    [8, 8],
  ]);
  assert.deepEqual(parseRanks(""), []);
});

test("only pooled calls are numbered", () => {
  assert.deepEqual(labelRanks([2, 3]), ["rank 2", "rank 3"]);
  assert.deepEqual(labelRanks([0, 1, 0]), ["rank 0, call 1", "rank 1, call 1", "rank 0, call 2"]);
});

test("numbers use an exponent only at extreme magnitudes", () => {
  assert.deepEqual(
    [0, 1234.5678, 1.23456e-5, -Infinity, NaN].map((value) => formatNumber(value, 3)),
    ["0", "1230", "1.23e-5", "-Inf", "NaN"],
  );
});

test("an error within the tolerance is not displayed beside the status error", () => {
  assert.equal(getDisplayedError("error", 1, 2), NaN);
  assert.equal(getDisplayedError("error", 3, 2), 3);
  assert.equal(getDisplayedError("pass", 1, 2), 1);
});

test("a fragment names a row and optionally a weight", () => {
  assert.equal(formatHash(7), "#7");
  assert.equal(formatHash(7, "a/b c.bias"), "#7/a%2Fb%20c.bias");
  assert.deepEqual(parseHash("#7/a%2Fb%20c.bias"), { row: 7, weightName: "a/b c.bias" });
  for (const hash of ["", "#x", "#7x", "#7/%"]) assert.equal(parseHash(hash).row, -1);
});
