// The worst status of each layer on each of the target's ranks, over one step: the forward pass, then the backward.
import { Chart, LABEL_ANGLE, shortenLayerName } from "./chart.js";
import { createElement, createText, getElement, setChildren } from "./dom.js";
import { createTag, describeRanks, formatCount, formatNumber, formatRanks, parseRanks } from "./format.js";
/** @import { Part, Report, Table } from "./data.js" */

const HEAT_GRADES = ["pass", "warning", "inherited", "origin"]; // in the order of the C++ enum
const HEAT_MARGIN = { left: 46, top: 14, bottom: 16 };
const MAX_LABEL_WIDTH = 90; // pixels; longer labels are clipped
const OUTSIDE_LAYERS = "outside layers";
const MIN_BAND_HEIGHT = 4,
  MAX_BAND_HEIGHT = 48; // pixels

export class HeatMap {
  /** @param {Report} report @param {Table} ranks @param {(row: number) => void} goTo */
  constructor(report, ranks, goTo) {
    this.report = report;
    this.rankTable = ranks;
    this.ranks = [...ranks.rank].filter((_, i) => ranks.side[i] === 0); // the target's ranks come first
    this.goTo = (/** @type {number} */ row) => row >= 0 && goTo(row);
    /** @type {Chart} */
    this.chart = new Chart("heat", () => this.paint());
    this.step = NaN;
    /** @type {Table | undefined} */
    this.heat = undefined;
    /**
     * For each rank, `cells` has the worst row of the heat table, or -1.
     * @type {{layer: string, direction: string, cells: Int32Array}[]}
     */
    this.columns = [];
    this.cursor = { column: -1, band: 0 };
    this.addEventListeners();
  }

  /** @param {number} step @param {Part | undefined} part */
  show(step, part) {
    if (step === this.step) return;
    this.step = step;
    this.heat = part && part.heat;
    this.columns = this.heat ? this.createColumns(this.heat) : [];
    this.chart.redraw();
  }

  /** @param {string} layer @param {string} direction */
  select(layer, direction) {
    this.cursor.column = this.columns.findIndex((column) => column.layer === layer && column.direction === direction);
    this.chart.redraw();
  }

  /** @param {Table} heat */
  createColumns(heat) {
    const { texts, names } = this.report;
    const layers = [...new Set(heat.layer)].sort((a, b) => Number(a === 0) - Number(b === 0));
    const columnByLayer = new Map(layers.map((layer, i) => [layer, i]));
    const indexByRank = new Map(this.ranks.map((rank, i) => [rank, i]));
    const lastRank = this.ranks[this.ranks.length - 1];
    const passes = names.direction.map((direction) =>
      layers.map((layer) => ({ layer: texts[layer], direction, cells: new Int32Array(this.ranks.length).fill(-1) })),
    );
    for (let cell = 0; cell < heat.row.length; ++cell) {
      const { cells } = passes[heat.direction[cell]][Number(columnByLayer.get(heat.layer[cell]))];
      // A call that only the golden run has is missing on every rank.
      for (const [first, last] of parseRanks(texts[heat.ranks[cell]] || `0-${lastRank}`)) {
        for (let rank = first; rank <= Math.min(last, lastRank); ++rank) {
          const rankIndex = indexByRank.get(rank);
          if (rankIndex !== undefined) cells[rankIndex] = this.selectWorseCell(cells[rankIndex], cell);
        }
      }
    }
    return [...passes[0], ...passes[1].reverse()].filter(({ cells }) => cells.some((cell) => cell >= 0));
  }

  /** @param {number} a @param {number} b  rows of the heat table, or -1 */
  selectWorseCell(a, b) {
    if (a < 0 || b < 0) return Math.max(a, b);
    const { grade, error_ratio: ratio } = /** @type {Table} */ (this.heat);
    return (grade[b] - grade[a] || (grade[a] === 0 ? ratio[b] - ratio[a] : a - b)) > 0 ? b : a;
  }

  /** Several ranks are merged into one band if there is not enough height for a band per rank. */
  computeGeometry() {
    const width = (this.chart.width - HEAT_MARGIN.left) / this.columns.length;
    const labels = this.columns.map(({ layer }) => shortenLayerName(layer) || OUTSIDE_LAYERS);
    const isSlanted = !labels.every((label) => this.chart.fitsHorizontally(label, width));
    const labelWidth = Math.min(MAX_LABEL_WIDTH, Math.max(...labels.map((label) => this.chart.measureText(label))));
    const bottom = isSlanted ? 10 + labelWidth * Math.sin(LABEL_ANGLE) : HEAT_MARGIN.bottom;
    const availableHeight = Math.max(MIN_BAND_HEIGHT, this.chart.height - HEAT_MARGIN.top - bottom);
    const ranksPerBand =
      2 ** Math.max(0, Math.ceil(Math.log2((this.ranks.length * MIN_BAND_HEIGHT) / availableHeight)));
    const bands = Math.ceil(this.ranks.length / ranksPerBand);
    return {
      ranksPerBand,
      bands,
      width,
      height: Math.min(MAX_BAND_HEIGHT, availableHeight / bands),
      labels,
      isSlanted,
    };
  }

  /** @param {number} column @param {number} band @param {number} ranksPerBand */
  getCell(column, band, ranksPerBand) {
    const cells = this.columns[column].cells.subarray(band * ranksPerBand, (band + 1) * ranksPerBand);
    return cells.reduce((a, b) => this.selectWorseCell(a, b), -1);
  }

  paint() {
    const { chart, heat } = this,
      { ranksPerBand, bands, width, height } = this.computeGeometry();
    const bandNote = ranksPerBand > 1 && `; each row shows the worst of ${formatCount(ranksPerBand, "rank")}`;
    setChildren(getElement("heat-scope"), `step ${this.step}, all micro-steps`, bandNote);
    if (!heat || this.columns.length === 0)
      return chart.drawLabel(
        heat ? "Nothing was compared in this step." : "This step was omitted from the report.",
        chart.width / 2,
        chart.height / 2,
      );
    const { left, top } = HEAT_MARGIN,
      gap = Math.min(width, height) > 5 ? 1 : 0;
    const radius = Math.min(3, width / 4, height / 4);
    /** @type {number[][]} */
    const origins = [];
    this.columns.forEach((_, column) => {
      for (let band = 0; band < bands; ++band) {
        const cell = this.getCell(column, band, ranksPerBand),
          grade = cell < 0 ? "stripe" : HEAT_GRADES[heat.grade[cell]];
        const x = left + column * width,
          y = top + band * height;
        const opacity =
          grade === "pass"
            ? 0.18 + 0.5 * Math.sqrt(Math.max(0, Math.min(1, heat.error_ratio[cell])))
            : ["warning", "inherited"].includes(grade)
              ? 0.4
              : 1;
        chart.drawBox(grade, x, y, width - gap, height - gap, opacity);
        const middle = [x + (width - gap) / 2, y + (height - gap) / 2];
        if (grade === "origin") origins.push(middle);
        else if (cell >= 0 && grade !== "pass" && radius > 1.2) chart.drawMarker(grade, middle[0], middle[1], radius);
      }
    });
    for (const [x, y] of origins)
      chart.drawMarker("origin", x, y, Math.max(2.5, radius * 1.2), radius > 2 ? "panel" : "text");
    this.paintAxes();
  }

  paintAxes() {
    const chart = this.chart,
      { ranksPerBand, bands, width, height, labels, isSlanted } = this.computeGeometry(),
      { left, top } = HEAT_MARGIN;
    const stride = 2 ** Math.max(0, Math.ceil(Math.log2(12 / height)));
    for (let band = 0; band < bands; band += stride)
      chart.drawLabel(String(this.ranks[band * ranksPerBand]), left - 6, top + (band + 0.5) * height, "right");
    chart.drawLabel("rank", left - 6, 6, "right");
    const spans = labels.map((text, i) => ({ text, left: left + i * width, right: left + (i + 1) * width }));
    if (isSlanted) chart.drawSlantedLabels(spans, top + bands * height + 5);
    else chart.drawAxisLabels(spans, top + bands * height + 9);
    this.columns.forEach(({ direction }, i) => {
      if (i > 0 && direction === this.columns[i - 1].direction) return;
      chart.drawBox("dim", left + i * width - 1, 0, 1, top + bands * height);
      chart.drawLabel(direction, left + i * width + 4, 6, "left");
    });
    const { column, band } = this.cursor,
      hasFocus = chart.canvas.matches(":focus-visible");
    if (column < 0) return;
    chart.context.strokeStyle = chart.colors[hasFocus ? "accent" : "text"];
    chart.context.lineWidth = hasFocus ? 2 : 1;
    chart.context.strokeRect(
      left + column * width - 0.5,
      top + (hasFocus ? band * height : 0) - 0.5,
      width,
      hasFocus ? height : bands * height,
    );
  }

  /**
   * Shows the cell's tooltip. Returns the row of the cell's node, or -1.
   * @param {number} column
   * @param {number} band
   */
  showCellTooltip(column, band) {
    const { ranksPerBand, bands, width, height } = this.computeGeometry(),
      heat = this.heat;
    if (!heat || !this.columns[column] || band < 0 || band >= bands) {
      this.chart.hideTooltip();
      return -1;
    }
    const { layer, direction } = this.columns[column],
      cell = this.getCell(column, band, ranksPerBand);
    const axes = ["tp", "cp", "ep", "dp", "pp"].filter(
      (axis) => ranksPerBand === 1 && this.report.summary.target.layout[axis] > 1,
    );
    const ranks = describeRanks(formatRanks(this.ranks.slice(band * ranksPerBand, (band + 1) * ranksPerBand)));
    const ratio =
      cell >= 0 && heat.error_ratio[cell] > 0 && ` ${formatNumber(heat.error_ratio[cell], 2)} times the tolerance`;
    const otherRanksNote =
      cell >= 0 && heat.row[cell] < 0 && " on this rank. Every call here has an error or warning on another rank";
    this.chart.showTooltip(
      HEAT_MARGIN.left + (column + 0.5) * width,
      HEAT_MARGIN.top + (band + 0.5) * height,
      createElement("code", "", layer || OUTSIDE_LAYERS),
      ` ${direction}`,
      createText("p", "dim", [ranks, ...axes.map((axis) => `${axis} ${this.rankTable[axis][band]}`)].join(", ")),
      createText(
        "p",
        "",
        cell < 0 ? "nothing was compared here" : createTag(HEAT_GRADES[heat.grade[cell]]),
        ratio,
        otherRanksNote,
      ),
    );
    return cell < 0 ? -1 : heat.row[cell];
  }

  addEventListeners() {
    const canvas = this.chart.canvas;
    /** @param {MouseEvent} event */
    const showTooltipAtPointer = (event) => {
      const { width, height } = this.computeGeometry();
      return this.showCellTooltip(
        Math.floor((event.offsetX - HEAT_MARGIN.left) / width),
        Math.floor((event.offsetY - HEAT_MARGIN.top) / height),
      );
    };
    canvas.onpointermove = showTooltipAtPointer;
    canvas.onclick = (event) => this.goTo(showTooltipAtPointer(event));
    canvas.onfocus = canvas.onblur = () => this.chart.redraw();
    canvas.onkeydown = (event) => {
      const move = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1], Enter: [0, 0] }[
        event.key
      ];
      if (!move || event.altKey) return;
      event.preventDefault();
      const column = Math.max(0, Math.min(this.cursor.column + move[0], this.columns.length - 1));
      const band = Math.max(0, Math.min(this.cursor.band + move[1], this.computeGeometry().bands - 1));
      this.cursor = { column, band };
      this.chart.redraw();
      const row = this.showCellTooltip(column, band);
      if (event.key === "Enter") this.goTo(row);
    };
  }
}
