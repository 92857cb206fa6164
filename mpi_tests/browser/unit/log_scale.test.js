import assert from "node:assert/strict";
import test from "node:test";
import { fitLogScale, getScaleFraction, listTicks } from "../../../src/report/html/log_scale.js";

const repeat = (value, count) => Array(count).fill(value);

test("a threefold jump spans a third of the axis, despite zeros and outliers", () => {
  const values = [0, 1e-9, NaN, ...repeat(0.01, 50), ...repeat(0.03, 50)];
  const scale = fitLogScale(values, [...repeat(0.05, 100), 40, Infinity]);
  assert.ok(getScaleFraction(scale, 0.03) - getScaleFraction(scale, 0.01) > 1 / 3);
  assert.ok(getScaleFraction(scale, 0.05) < 1);
  assert.equal(getScaleFraction(scale, 0), 0);
});

test("the largest value is inside the scale, however far above the limit", () => {
  const scale = fitLogScale([...repeat(1e-7, 1000), 20], repeat(1e-5, 1001));
  assert.ok(10 ** scale.low < 1e-7 && 10 ** scale.high > 20);
});

test("degenerate data give a finite scale of at least one decade", () => {
  for (const [values, limits] of [
    [[], []],
    [[0, NaN], [NaN]],
    [[2], []],
    [[0], [1e-6]],
    [[1e-30], [1]],
  ]) {
    const { low, high } = fitLogScale(values, limits);
    assert.ok(Number.isFinite(high - low) && high - low > 0.999, `${values} and ${limits}`);
  }
});

test("ticks thin out as the scale grows", () => {
  assert.deepEqual(listTicks({ low: -2.2, high: -0.9 }, 7), ["1e-2", "3e-2", "1e-1"]);
  assert.deepEqual(listTicks({ low: -4.2, high: 0.1 }, 7), ["1e-4", "1e-3", "1e-2", "1e-1", "1e0"]);
  assert.deepEqual(listTicks({ low: -9, high: 1 }, 3), ["1e-8", "1e-4", "1e0"]);
});
