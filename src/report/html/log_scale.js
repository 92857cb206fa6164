// Fits a logarithmic axis to the data.

/** @typedef {{low: number, high: number}} LogScale  the base-10 logarithms of the bounds */

const OUTLIER_FRACTION = 0.05;
const DECADES_UNDER_LIMIT = 3;
const PADDING_FRACTION = 0.06;

/** @param {number[]} numbers  those that are not positive and finite are dropped */
function sortLogarithms(numbers) {
  return Float64Array.from(numbers, Math.log10).filter(Number.isFinite).sort();
}

/** @param {Float64Array} sorted @param {number} fraction @returns {number | undefined} */
function getQuantile(sorted, fraction) {
  return sorted[Math.round(fraction * (sorted.length - 1))];
}

/**
 * Returns a scale of at least one decade that covers the largest value. It may exclude the smallest few values and the
 * largest few limits, and values far below every limit, because they would compress all others.
 * @param {number[]} values @param {number[]} limits
 * @param {number[]} trendValues  are covered even if they are among the smallest
 * @returns {LogScale}
 */
export function fitLogScale(values, limits, trendValues = []) {
  const [valueLogs, limitLogs, trendLogs] = [[...values, ...trendValues], limits, trendValues].map(sortLogarithms);
  if (valueLogs.length + limitLogs.length === 0) return { low: -0.5, high: 0.5 };
  const lowLimit = getQuantile(limitLogs, OUTLIER_FRACTION);
  const low = Math.max(
    Math.min(
      getQuantile(valueLogs, OUTLIER_FRACTION) ?? Infinity,
      trendLogs[0] ?? Infinity,
      (lowLimit ?? Infinity) - 0.3,
    ),
    (lowLimit ?? -Infinity) - DECADES_UNDER_LIMIT,
  );
  const high = Math.max(valueLogs.at(-1) ?? -Infinity, getQuantile(limitLogs, 1 - OUTLIER_FRACTION) ?? -Infinity);
  const padding = Math.max(PADDING_FRACTION * (high - low), (1 - (high - low)) / 2);
  return { low: low - padding, high: high + padding };
}

/**
 * Returns the position of `value` on `scale`, clamped to [0, 1].
 * @param {LogScale} scale @param {number} value
 */
export function getScaleFraction({ low, high }, value) {
  return Math.max(0, Math.min(1, (Math.log10(value) - low) / (high - low)));
}

/**
 * Returns about `maxCount` ticks or fewer: 1 and 3 times the powers of ten if those fit, otherwise powers of ten.
 * @param {LogScale} scale @param {number} maxCount
 * @returns {string[]} as in "3e-2"
 */
export function listTicks({ low, high }, maxCount) {
  const stride = Math.ceil((high - low) / Math.max(1, maxCount)),
    mantissas = 2 * (high - low) <= maxCount ? [1, 3] : [1],
    ticks = [];
  for (let decade = Math.floor(low / stride) * stride; decade <= high; decade += stride)
    ticks.push(...mantissas.map((mantissa) => `${mantissa}e${decade}`));
  return ticks.filter((tick) => Math.log10(Number(tick)) >= low && Math.log10(Number(tick)) <= high);
}
