// Lets the user pair modules that only one run has, or whose counterpart was guessed.
import { SIDES } from "./data.js";
import { createButton, createCopyButton, createElement } from "./dom.js";
import { formatCount } from "./format.js";
import { areConflicting, createPair, formatMapping, getPairedAncestors } from "./mapping_yaml.js";
/** @import { Side } from "./data.js" */
/** @import { Pair } from "./mapping_yaml.js" */
/** @import { WorkItem } from "./work_item.js" */

/** @param {WorkItem} workItem @param {number} node */
function canBePaired(workItem, node) {
  const pathCount = SIDES.filter((side) => workItem.getModulePath(node, side)).length;
  return workItem.isGuessed(node)
    ? pathCount === 2
    : pathCount === 1 && workItem.hasSide(node, "target") !== workItem.hasSide(node, "golden");
}

/**
 * Returns the guessed pairs whose paths differ. Fused modules are excluded, because a mapping is one-to-one.
 * @param {WorkItem} workItem
 */
function findGuessedPairs(workItem) {
  const pairs = new Map(
    workItem
      .findNodes((node) => workItem.isGuessed(node) && canBePaired(workItem, node))
      .map((node) => createPair(workItem, node, node))
      .map((pair) => [JSON.stringify([pair.target, pair.golden]), pair]),
  );
  /** @type {Map<string, number>} */
  const useCounts = new Map();
  const getKeys = (/** @type {Pair} */ pair) => SIDES.map((side) => `${side} ${pair[side]}`);
  for (const key of [...pairs.values()].flatMap(getKeys)) useCounts.set(key, (useCounts.get(key) || 0) + 1);
  return [...pairs.values()].filter(
    (pair) => pair.target !== pair.golden && getKeys(pair).every((key) => useCounts.get(key) === 1),
  );
}

export class Mapping {
  /** @param {() => void} onChange */
  constructor(onChange) {
    this.onChange = onChange;
    /** @type {Pair[]} */
    this.pairs = [];
    this.includesGuesses = false;
  }

  /** @param {WorkItem} workItem @param {number} node @param {Side} side */
  findPair(workItem, node, side = workItem.getPrimarySide(node)) {
    return this.pairs.find((pair) => canBePaired(workItem, node) && pair[side] === workItem.getModulePath(node, side));
  }

  /**
   * Returns the path of the module that the user paired with `node`, or "".
   * @param {WorkItem} workItem
   * @param {number} node
   */
  getCounterpartPath(workItem, node) {
    const pair = this.findPair(workItem, node);
    return !pair ? "" : workItem.hasSide(node, "target") ? pair.golden : pair.target;
  }

  /**
   * Returns the other run's unmatched or guessed modules under the same paired parent, by path.
   * @param {WorkItem} workItem
   * @param {number} node
   * @param {Side} side  the other run
   */
  findCandidates(workItem, node, side) {
    const parentModule = getPairedAncestors(workItem, node)[0];
    const others = workItem.findNodes(
      (other) =>
        canBePaired(workItem, other) &&
        workItem.hasSide(other, side) &&
        workItem.getModulePath(other, side) !== workItem.getModulePath(node, side) &&
        workItem.getDirection(other) === workItem.getDirection(node) &&
        !this.findPair(workItem, other, side) &&
        getPairedAncestors(workItem, other)[0] === parentModule,
    );
    return new Map(others.map((other) => [workItem.getModulePath(other, side), other]));
  }

  /** @param {WorkItem} workItem @param {number} node */
  renderControls(workItem, node) {
    const pair = this.findPair(workItem, node);
    if (pair) {
      return createElement(
        "p",
        "controls",
        createElement("code", "", `${pair.target} ⇄ ${pair.golden}`),
        createButton("Unpair", () => {
          this.pairs = this.pairs.filter((item) => item !== pair);
          this.onChange();
        }),
      );
    }
    const side = workItem.hasSide(node, "target") ? "golden" : "target",
      candidates = [...this.findCandidates(workItem, node, side)];
    if (candidates.length === 0)
      return createElement(
        "p",
        "dim",
        "The other run has no unmatched or guessed module left under the same parent module.",
      );
    const menu = createElement(
      "select",
      "",
      ...candidates.map(
        ([path, other]) => new Option(`${path} (${workItem.parseModuleName(other, side).type})`, String(other)),
      ),
    );
    menu.id = "counterpart";
    menu.setAttribute("aria-label", "Module of the other run");
    return createElement(
      "p",
      "controls",
      menu,
      createButton(workItem.isGuessed(node) ? "Pair instead" : "Pair", () => {
        const other = Number(menu.value);
        this.pairs.push(side === "golden" ? createPair(workItem, node, other) : createPair(workItem, other, node));
        this.onChange();
      }),
    );
  }

  /** @param {number} count */
  renderGuessesCheckbox(count) {
    const checkbox = Object.assign(createElement("input", ""), {
      id: "with-guesses",
      type: "checkbox",
      checked: this.includesGuesses,
    });
    checkbox.onchange = () => {
      this.includesGuesses = checkbox.checked;
      this.onChange();
    };
    return createElement(
      "label",
      "controls",
      checkbox,
      `Include the ${formatCount(count, "guessed module pair")} of this micro-step`,
    );
  }

  /** @param {Pair[]} guesses */
  renderYaml(guesses) {
    const pathPairs = this.pairs.filter((pair) => this.pairs.some((other) => areConflicting(pair, other))),
      classPairs = this.pairs.filter((pair) => !pathPairs.includes(pair));
    const isNotOverridden = (/** @type {Pair} */ guess) =>
      !classPairs.some((pair) => areConflicting(pair, guess)) &&
      !this.pairs.some((pair) => SIDES.some((side) => `${guess[side]}.`.startsWith(`${pair[side]}.`)));
    const text = formatMapping(classPairs, [...pathPairs, ...guesses.filter(isNotOverridden)]);
    if (!text) return false;
    const listing = Object.assign(createElement("pre", "", text), { id: "mapping" });
    const instructions = createElement(
      "span",
      "dim",
      "Save this as a YAML file, and run the comparison again with ",
      createElement("code", "", "--layer-mapping"),
      ".",
    );
    return createElement(
      "div",
      "",
      listing,
      createElement("p", "controls", createCopyButton(listing), instructions),
      pathPairs.length > 0 &&
        createElement(
          "p",
          "note",
          "You paired modules of the same class in different ways, so those pairs apply only to their exact paths.",
        ),
    );
  }

  /**
   * Renders the pairing section of the details panel.
   * @param {WorkItem} workItem
   * @param {number} node
   */
  renderPanel(workItem, node) {
    if (!workItem.report.summary.golden || !canBePaired(workItem, node)) return false;
    const guesses = findGuessedPairs(workItem);
    return createElement(
      "div",
      "",
      this.renderControls(workItem, node),
      guesses.length > 0 && this.renderGuessesCheckbox(guesses.length),
      this.renderYaml(this.includesGuesses ? guesses : []),
    );
  }
}
