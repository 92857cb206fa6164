// Decompresses the parts that the C++ report writer embeds in the page, each on first use.
import { getElement } from "./dom.js";

/**
 * @typedef {Record<string, Uint8Array | Int32Array | Uint32Array | Float32Array | Float64Array>} Table  by column
 * @typedef {Record<string, Table>} Part
 * @typedef {"target" | "golden"} Side
 * @typedef {{step: number, replica: number, replicas: string, micro_step: number, first_row: number, rows: number,
 *   counts: number[], part: number}} WorkItemEntry  a micro-step of one replica, or of all `replicas` that
 *   share experts. `counts` is in the order of FILTERS. `part` is -1 if the tree is omitted from the page.
 * @typedef {{step: number, replica: number, micro_step: number, direction: string, module: string, node: string,
 *    slot: string, ranks: number[], kind: string, source: string, explanation: string, side: Side, row: number}}
 * ErrorOrigin
 * @typedef {{layout: Record<string, number>, inferred: string[], assumption: string, path: string, task: string,
 *   level: string, order: string, dialects?: string[],
 *   coverage?: Record<string, {judged: number, recorded: number}>}} Run
 * @typedef {{verdict: string, target: Run, golden?: Run, baseline?: Run, nodes: Record<string, number>,
 *   coverage?: Record<string, number>, tensors?: Record<string, number>, gradient_scale?: number,
 *   slots_judged: number, unjudged: Record<string, number>, steps: number[], not_compared: string[],
 *   stopped_early: {side: string, step: number, rank: number, last_call: string}[], origin_count: number,
 *   origins: ErrorOrigin[], headline?: string, doubts?: {why: string, remedy: string}[], left_out?: string[],
 *   unused_rules?: string[], differing_settings?: string[],
 *   excuses?: Record<string, number>, unmatched?: Record<string, number>}} Summary
 * @typedef {{value: number | null, row: number, grade: string}} DriftCell
 * @typedef {{columns: string[], lines: {name: string, is_weight: boolean, cells: DriftCell[]}[],
 *   weights: number, is_history: boolean}} Drift
 * @typedef {{version: string, summary: Summary, names: Record<string, string[]>, units: WorkItemEntry[],
 *   steps: Record<string, number>, details: {first_slot: number, end_slot: number, part: number}[],
 *   slot_count: number, megabytes: number, ranks: number, texts: string[], drift: Drift | null,
 *   tokens: Drift | null, blamed_rows: number[], covered_side: Side}} Index
 */

/** @type {Side[]} */
export const SIDES = ["target", "golden"];
const ARRAY_TYPES = {
  Uint8: Uint8Array,
  Int32: Int32Array,
  Uint32: Uint32Array,
  Float32: Float32Array,
  Float64: Float64Array,
};
const MAX_CACHED_PARTS = 24;

/** @param {Element} element */
function decompress(element) {
  const text = atob(String(element.textContent));
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; ++i) bytes[i] = text.charCodeAt(i);
  const compressed = /** @type {ReadableStream} */ (new Response(bytes).body);
  return new Response(compressed.pipeThrough(new DecompressionStream("deflate")));
}

/** @param {ArrayBuffer} buffer @returns {Part} */
function viewTables(buffer) {
  const start = new Uint8Array(buffer).indexOf("\n".charCodeAt(0)) + 1;
  const tables = JSON.parse(new TextDecoder().decode(buffer.slice(0, start)));
  for (const table of Object.values(tables)) {
    for (const [name, [type, offset, bytes]] of Object.entries(table)) {
      const Column = ARRAY_TYPES[/** @type {keyof typeof ARRAY_TYPES} */ (type)];
      table[name] = new Column(buffer, start + offset, bytes / Column.BYTES_PER_ELEMENT);
    }
  }
  return tables;
}

export class Report {
  static async open() {
    return new Report(await decompress(/** @type {Element} */ (getElement("parts").lastElementChild)).json());
  }

  /** @param {Index} index */
  constructor(index) {
    this.index = index;
    this.summary = index.summary;
    this.names = index.names;
    this.texts = index.texts;
    this.entries = index.units;
    this.sides = this.summary.golden ? SIDES : SIDES.slice(0, 1);
    this.hasReplicas = this.summary.target.layout.dp > 1;
    /** @type {Map<number, Promise<Part>>} an LRU cache, with the least recently used part first */
    this.parts = new Map();
  }

  /** @param {number} partIndex */
  loadPart(partIndex) {
    const part =
      this.parts.get(partIndex) || decompress(getElement("parts").children[partIndex]).arrayBuffer().then(viewTables);
    this.parts.delete(partIndex);
    this.parts.set(partIndex, part);
    if (this.parts.size > MAX_CACHED_PARTS) this.parts.delete([...this.parts.keys()][0]);
    return part;
  }

  /**
   * Returns the step's heat map and links, or undefined if the whole step is omitted.
   * @param {number} step
   */
  async loadStep(step) {
    return step in this.index.steps ? this.loadPart(this.index.steps[step]) : undefined;
  }

  /** @param {number} row */
  findEntry(row) {
    return this.entries.find((entry) => row >= entry.first_row && row < entry.first_row + entry.rows);
  }

  /**
   * Returns the chunk that contains these slots, or undefined if they are omitted.
   * @param {number} first
   * @param {number} count
   */
  findSlotChunk(first, count) {
    return this.index.details.find((chunk) => chunk.first_slot <= first && first + count <= chunk.end_slot);
  }

  /** Chunks may overlap. */
  countIncludedSlots() {
    let includedCount = 0,
      end = 0;
    for (const chunk of [...this.index.details].sort((a, b) => a.first_slot - b.first_slot)) {
      includedCount += Math.max(0, chunk.end_slot - Math.max(end, chunk.first_slot));
      end = Math.max(end, chunk.end_slot);
    }
    return includedCount;
  }
}
