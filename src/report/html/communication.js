// The communication calls of a node, with links to the nodes of the peer ranks.
import { SIDES } from "./data.js";
import { createElement, createText } from "./dom.js";
import { createRowLink, describeMicroStep, describeRanks, formatRanks } from "./format.js";
/** @import { Report, Side, Table, WorkItemEntry } from "./data.js" */
/** @import { WorkItem } from "./work_item.js" */

const MAX_PEERS = 32;

/**
 * Returns the communication operations that the node at `row` takes part in, with the ranks of each participant.
 * @param {Report} report @param {Table} links @param {number} row
 */
function findExchanges(report, links, row) {
  /** @param {number} link */
  const getKey = (link) => {
    const operation = report.names.operation[links.operation[link]].replace("receive", "send");
    return `${links.side[link]} ${links.channel[link]} ${links.sequence[link]} ${operation}`;
  };
  /** @type {Map<string, {link: number, nodes: Map<number, number[]>}>} */
  const exchanges = new Map();
  const sequences = new Set();
  for (let link = links.node.indexOf(row); links.node[link] === row; ++link) {
    exchanges.set(getKey(link), { link, nodes: new Map() });
    sequences.add(links.sequence[link]);
  }
  for (let link = 0; exchanges.size > 0 && link < links.node.length; ++link) {
    const exchange = sequences.has(links.sequence[link]) && exchanges.get(getKey(link));
    if (!exchange) continue;
    const ranks = exchange.nodes.get(links.node[link]) || [];
    ranks.push(links.rank[link]);
    exchange.nodes.set(links.node[link], ranks);
  }
  return [...exchanges.values()];
}

/**
 * @param {WorkItem} workItem
 * @param {number} node
 * @param {Table} links  of the step
 * @returns {HTMLElement | false}
 */
export function renderCommunication(workItem, node, links) {
  const { report, entry } = workItem,
    row = entry.first_row + node;
  const isStepComplete = report.entries.every((other) => other.step !== entry.step || other.part >= 0);
  /** @param {number} other @param {Side} side */
  const getNodeName = (other, side) => {
    const peerEntry = /** @type {WorkItemEntry} */ (report.findEntry(other));
    return peerEntry === entry
      ? workItem.getName(other - entry.first_row, side)
      : describeMicroStep(peerEntry, report.hasReplicas);
  };
  const items = findExchanges(report, links, row).map(({ link, nodes }) => {
    const side = SIDES[links.side[link]],
      channel = report.texts[links.channel[link]],
      isPointToPoint = channel.includes(">");
    const group = isPointToPoint
      ? `rank ${channel.replace(">", " → ")}`
      : channel === "all"
        ? "all ranks"
        : describeRanks(channel);
    const peers = [...nodes].filter(([other]) => other !== row);
    const noPeerText = !isStepComplete
      ? "no other participant is included in this report"
      : isPointToPoint
        ? "the peer's call was not recorded"
        : `this node merges the calls of ${describeRanks(formatRanks(nodes.get(row) || []))}`;
    return createText(
      "li",
      "",
      createElement("b", "", report.names.operation[links.operation[link]]),
      ` call ${links.sequence[link]}, ${group}${report.summary.golden ? ` of the ${side} run` : ""}`,
      peers.length === 0 && createText("span", "dim", `; ${noPeerText}`),
      ...peers
        .slice(0, MAX_PEERS)
        .map(([other, ranks]) =>
          createText(
            "p",
            "peer",
            `${describeRanks(formatRanks(ranks))}: `,
            createRowLink(other, getNodeName(other, side)),
          ),
        ),
      peers.length > MAX_PEERS && createElement("p", "dim", `and ${peers.length - MAX_PEERS} more`),
    );
  });
  return items.length > 0 && createElement("ul", "", ...items);
}
