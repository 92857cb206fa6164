// Selects the slot that the details panel expands.

/**
 * @typedef {{module: string, name: string, status: string, reason: string, errorRatio: number, hasRankRows: boolean,
 *   isNonFinite: boolean}} SlotSummary
 * @typedef {(slot: SlotSummary) => boolean} SlotPredicate
 */

const STATUSES_BY_SEVERITY = ["unmatched", "unjudged", "pass", "warning", "error"];

/**
 * Returns the full name of the weight that a slot holds, as in `fc.bias`, or "" if it holds no weight or gradient.
 * @param {string} module @param {string} slotName
 */
export function getWeightName(module, slotName) {
  const [, parameter] = /^parameters(?:_grad)?\.(.*)/s.exec(slotName) || [];
  return parameter ? [module, parameter].filter(Boolean).join(".") : "";
}

/**
 * Returns the index of the worst slot among those that `isRequested` accepts, or among all if it accepts none. Of a
 * communication, it prefers a slot whose ranks differ, because that shows which rank contributed the error.
 * @param {SlotSummary[]} slots @param {SlotPredicate} isRequested @param {boolean} isCommunication
 */
export function selectSlot(slots, isRequested, isCommunication) {
  const priorities = slots.map((slot) => [
    Number(isRequested(slot)),
    STATUSES_BY_SEVERITY.indexOf(slot.status),
    Number(isCommunication && slot.isNonFinite),
    Number(isCommunication && slot.hasRankRows),
    slot.errorRatio || 0,
  ]);
  return priorities.reduce((best, priority, index) => {
    const difference = priority.map((value, i) => value - priorities[best][i]).find(Boolean) ?? 0;
    return difference >= 0 ? index : best;
  }, 0);
}
