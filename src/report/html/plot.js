// Plots each node's error and tolerance in execution order, on a log scale that is fitted to the visible nodes.
// Without a golden run there is no error, so it plots the largest magnitude in the node's outputs.
import { Chart, shortenLayerName } from "./chart.js";
import { createElement, createText, getElement } from "./dom.js";
import { createTag, formatErrorRatio, formatNumber } from "./format.js";
import { fitLogScale, getScaleFraction, listTicks } from "./log_scale.js";
/** @import { AxisSpan } from "./chart.js" */
/** @import { WorkItem } from "./work_item.js" */

/** @typedef {{node: number, position: number, grade: string, value: number, tolerance: number}} Point */

const PLOT_MARGIN = { left: 54, right: 6, top: 14, bottom: 16 };
const OFF_SCALE_HEIGHT = 16; // pixels above the scale, for mismatches without a finite error
const UNDER_SCALE_HEIGHT = 10; // pixels below the scale, for zeros and other values that are too small for it
const MIN_TICK_DISTANCE = 15; // pixels

export class Plot {
  /** @param {(node: number) => void} onSelect */
  constructor(onSelect) {
    this.onSelect = onSelect;
    /** @type {Chart} */
    this.chart = new Chart("plot", () => this.paint());
    /** @type {WorkItem | undefined} */
    this.workItem = undefined;
    /** @type {number[]} */
    this.order = [];
    /** @type {Point[]} */
    this.points = [];
    this.selected = -1;
    this.view = { from: 0, to: 1 };
    /** @type {Point[]} the outputs of whole layers, which a line joins */
    this.layerPoints = [];
    this.hasOffScalePoints = false;
    /** If true, each error is divided by its tolerance. */
    this.isNormalized = false;
    this.scale = { low: 0, high: 1 };
    /** @type {{start: number, end: number} | undefined} */
    this.drag = undefined;
    this.addEventListeners();
  }

  /** @param {WorkItem} workItem */
  show(workItem) {
    this.workItem = workItem;
    this.selected = -1;
    this.order = workItem.getExecutionOrder();
    this.createPoints(workItem);
    this.zoom(0, this.order.length);
  }

  /** @param {WorkItem} workItem */
  createPoints(workItem) {
    const { magnitude, tolerance, result_l2: l2Errors } = workItem.nodes;
    /** @param {number} node */
    const getValues = (node) => {
      if (magnitude) return { value: magnitude[node], tolerance: NaN };
      const error = workItem.getError(node);
      return this.isNormalized
        ? { value: error === 0 ? 0 : error / tolerance[node], tolerance: 1 }
        : { value: error, tolerance: tolerance[node] };
    };
    this.points = this.order
      .map((node, position) => ({ node, position, grade: workItem.getGrade(node), ...getValues(node) }))
      .filter(({ grade, value }) => (grade === "pass" ? !Number.isNaN(value) : !grade.startsWith("un")));
    // A node's error is that of its worst test, which varies from node to node. The L2 error is comparable.
    this.layerPoints = this.points
      .filter(({ node }) => workItem.isLayer(node))
      .map((point) =>
        this.isNormalized || !(l2Errors[point.node] >= 0) ? point : { ...point, value: l2Errors[point.node] },
      )
      .filter(({ value }) => Number.isFinite(value));
    this.hasOffScalePoints = this.points.some(({ value }) => !Number.isFinite(value));
  }

  toggleNormalization() {
    this.isNormalized = !this.isNormalized;
    getElement("normalize").setAttribute("aria-pressed", String(this.isNormalized));
    this.createPoints(/** @type {WorkItem} */ (this.workItem));
    this.zoom(this.view.from, this.view.to);
  }

  /** @param {number} node */
  select(node) {
    this.selected = this.order.indexOf(node);
    const { from, to } = this.view;
    if (this.selected >= 0 && (this.selected < from || this.selected >= to)) this.zoomBy(1);
    else this.chart.redraw();
  }

  /** @param {Point[]} points */
  selectVisible(points) {
    return points.filter(({ position }) => position >= this.view.from && position < this.view.to);
  }

  /** @param {number} from @param {number} to */
  zoom(from, to) {
    const span = Math.max(1, Math.min(Math.max(8, to - from), this.order.length));
    const start = Math.max(0, Math.min(from, this.order.length - span));
    this.view = { from: start, to: start + span };
    const points = this.selectVisible(this.points);
    this.scale = fitLogScale(
      points.map(({ value }) => value),
      points.map(({ tolerance }) => tolerance),
      this.selectVisible(this.layerPoints).map(({ value }) => value),
    );
    getElement("unzoom").hidden = span >= this.order.length;
    this.chart.redraw();
  }

  /**
   * Zooms around the selected node.
   * @param {number} factor
   */
  zoomBy(factor) {
    const half = (this.view.to - this.view.from) / factor / 2;
    this.zoom(this.selected - half, this.selected + half);
  }

  getPixelsPerNode() {
    return (this.chart.width - PLOT_MARGIN.left - PLOT_MARGIN.right) / (this.view.to - this.view.from);
  }

  /** @param {number} position */
  getX(position) {
    return PLOT_MARGIN.left + (position + 0.5 - this.view.from) * this.getPixelsPerNode();
  }

  /** @param {number} value */
  getY(value) {
    if (!Number.isFinite(value)) return PLOT_MARGIN.top + OFF_SCALE_HEIGHT / 2 - 2;
    const top = PLOT_MARGIN.top + (this.hasOffScalePoints ? OFF_SCALE_HEIGHT : 0) + 4,
      bottom = this.chart.height - PLOT_MARGIN.bottom - 5 - UNDER_SCALE_HEIGHT;
    if (value < 10 ** this.scale.low) return bottom + UNDER_SCALE_HEIGHT;
    return bottom - getScaleFraction(this.scale, value) * (bottom - top);
  }

  paint() {
    const { chart, workItem } = this;
    if (!workItem) return;
    if (this.points.length === 0)
      return chart.drawLabel("This micro-step has no values to plot.", chart.width / 2, chart.height / 2);
    const visiblePoints = this.selectVisible(this.points);
    this.paintLayers(workItem);
    this.paintScale();
    this.paintTolerance(visiblePoints);
    const top = PLOT_MARGIN.top,
      height = chart.height - top - PLOT_MARGIN.bottom;
    if (this.selected >= this.view.from)
      chart.drawBox("text", Math.round(this.getX(this.selected)), top, 1, height, 0.6);
    this.paintPoints(visiblePoints.filter(({ grade }) => grade !== "origin"));
    this.paintLayerLine(workItem);
    this.paintOrigins(visiblePoints.filter(({ grade }) => grade === "origin"));
    if (this.drag) chart.drawBox("accent", this.drag.start, top, this.drag.end - this.drag.start, height, 0.2);
  }

  /**
   * Returns the ranges of the visible nodes over which `getKey` is constant.
   * @param {(node: number) => string} getKey
   */
  findSpans(getKey) {
    /** @type {AxisSpan[]} */
    const spans = [];
    const half = this.getPixelsPerNode() / 2;
    for (let index = Math.ceil(this.view.from); index < Math.floor(this.view.to); ++index) {
      const text = getKey(this.order[index]),
        last = spans[spans.length - 1];
      if (last && last.text === text) last.right = this.getX(index) + half;
      else spans.push({ text, left: this.getX(index) - half, right: this.getX(index) + half });
    }
    return spans;
  }

  /** @param {WorkItem} workItem */
  paintLayers(workItem) {
    const chart = this.chart,
      height = chart.height - PLOT_MARGIN.bottom;
    const layers = this.findSpans((node) => workItem.getText(node, "layer")).filter(({ text }) => text);
    layers.forEach(({ left, right }, i) => {
      if (i % 2 === 0) chart.drawBox("stripe", left, PLOT_MARGIN.top, right - left, height - PLOT_MARGIN.top);
    });
    chart.drawAxisLabels(
      layers.map((span) => ({ ...span, text: shortenLayerName(span.text) })),
      height + 9,
    );
    if (layers.length > 0) chart.drawLabel("layer", PLOT_MARGIN.left - 8, height + 9, "right");
    for (const { text, left, right } of this.findSpans((node) => workItem.getPhase(node))) {
      if (right - left < 64) continue;
      chart.drawBox("line", left, 0, 1, height);
      chart.drawLabel(text, left + 5, 6, "left");
    }
  }

  paintScale() {
    const chart = this.chart,
      left = PLOT_MARGIN.left;
    for (const tick of listTicks(this.scale, (this.getY(0) - this.getY(Number.MAX_VALUE)) / MIN_TICK_DISTANCE)) {
      const y = Math.round(this.getY(Number(tick)));
      chart.drawBox("line", left, y, chart.width - left - PLOT_MARGIN.right, 1, 0.6);
      chart.drawLabel(tick, left - 8, y, "right");
    }
    if (this.hasOffScalePoints) chart.drawLabel("no value", left - 8, this.getY(NaN), "right");
    chart.drawLabel("below", left - 8, this.getY(0), "right");
  }

  /**
   * Draws the tolerance band. Where several nodes map to one pixel column, it uses their largest tolerance.
   * @param {Point[]} points
   */
  paintTolerance(points) {
    /** @type {Map<number, number>} */
    const maxToleranceByX = new Map();
    for (const { position, tolerance } of points) {
      const x = Math.floor((this.getX(position) - this.getPixelsPerNode() / 2) / 2) * 2;
      if (tolerance > 0) maxToleranceByX.set(x, Math.max(maxToleranceByX.get(x) || 0, tolerance));
    }
    if (maxToleranceByX.size === 0) return;
    const { context, colors, width, height } = this.chart,
      steps = [...maxToleranceByX],
      right = width - PLOT_MARGIN.right;
    context.beginPath();
    steps.forEach(([x, tolerance], i) => {
      context.lineTo(i === 0 ? PLOT_MARGIN.left : x, this.getY(tolerance));
      context.lineTo(i + 1 < steps.length ? steps[i + 1][0] : right, this.getY(tolerance));
    });
    context.strokeStyle = context.fillStyle = colors.accent;
    context.globalAlpha = 0.55;
    context.stroke();
    context.lineTo(right, height - PLOT_MARGIN.bottom);
    context.lineTo(PLOT_MARGIN.left, height - PLOT_MARGIN.bottom);
    context.globalAlpha = 0.1;
    context.fill();
    context.globalAlpha = 1;
  }

  /** @param {Point[]} points */
  paintPoints(points) {
    const radius = Math.max(1.6, Math.min(3, 1.5 + this.getPixelsPerNode() / 2));
    const painted = new Set();
    for (const { position, grade, value } of points) {
      const x = this.getX(position),
        y = this.getY(value),
        pixel = `${x >> 1} ${y >> 1} ${grade}`;
      if (!painted.has(pixel)) this.chart.drawMarker(grade, x, y, radius);
      painted.add(pixel);
    }
  }

  /**
   * Joins the outputs of consecutive layers within each pass.
   * @param {WorkItem} workItem
   */
  paintLayerLine(workItem) {
    const { context, colors } = this.chart;
    context.beginPath();
    this.selectVisible(this.layerPoints).forEach(({ node, position, value }, i, points) => {
      const isSamePass = i > 0 && workItem.getDirection(points[i - 1].node) === workItem.getDirection(node);
      context[isSamePass ? "lineTo" : "moveTo"](this.getX(position), this.getY(value));
    });
    context.strokeStyle = colors.text;
    context.lineWidth = 1.5;
    context.stroke();
  }

  /** @param {Point[]} points */
  paintOrigins(points) {
    for (const { position, grade, value } of points) {
      this.chart.drawMarker(grade, this.getX(position), this.getY(value), 6.5, "panel");
      this.chart.drawMarker(grade, this.getX(position), this.getY(value), 5);
    }
  }

  /**
   * Returns the point nearest to the pointer. Origins are drawn larger, and have a larger hit area.
   * @param {PointerEvent} event
   */
  findNearestPoint({ offsetX, offsetY }) {
    let nearest,
      minValue = 24;
    for (const point of this.points) {
      const distance = Math.hypot(this.getX(point.position) - offsetX, this.getY(point.value) - offsetY);
      const weighted = distance - (point.grade === "origin" ? 6 : 0);
      if (weighted < minValue) [nearest, minValue] = [point, weighted];
    }
    return nearest;
  }

  /** @param {PointerEvent} event */
  showPointTooltip(event) {
    const point = this.findNearestPoint(event),
      workItem = this.workItem;
    if (!point || !workItem) return this.chart.hideTooltip();
    const valueText = Number.isNaN(point.value)
      ? workItem.getReason(point.node)
      : workItem.nodes.magnitude
        ? `largest magnitude ${formatNumber(point.value, 3)}`
        : formatErrorRatio(workItem.getError(point.node), workItem.nodes.tolerance[point.node]);
    this.chart.showTooltip(
      event.offsetX,
      event.offsetY,
      createElement("code", "", workItem.getName(point.node)),
      createElement("p", "dim", workItem.getText(point.node, "module")),
      createText("p", "", createTag(point.grade), " ", valueText),
    );
  }

  addEventListeners() {
    const canvas = this.chart.canvas;
    canvas.onpointerdown = (event) => {
      this.drag = { start: event.offsetX, end: event.offsetX };
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = (event) => {
      if (!this.drag) return this.showPointTooltip(event);
      this.drag.end = event.offsetX;
      this.chart.redraw();
    };
    canvas.onpointercancel = () => (this.drag = undefined);
    canvas.onpointerup = (event) => {
      if (!this.drag) return;
      const bounds = [this.drag.start, event.offsetX].sort((a, b) => a - b);
      const [from, to] = bounds.map((x) => this.view.from + (x - PLOT_MARGIN.left) / this.getPixelsPerNode());
      this.drag = undefined;
      if (bounds[1] - bounds[0] > 6) return this.zoom(from, to);
      const point = this.findNearestPoint(event);
      if (point) this.onSelect(point.node);
    };
    getElement("normalize").onclick = () => this.toggleNormalization();
    canvas.ondblclick = getElement("unzoom").onclick = () => this.zoom(0, this.order.length);
    canvas.onkeydown = (event) => {
      if (!["ArrowLeft", "ArrowRight"].includes(event.key) || event.altKey) return;
      event.preventDefault();
      const later = this.points.find(({ position }) => position > this.selected);
      const earlier = this.points.filter(({ position }) => position < this.selected).pop();
      const point = event.key === "ArrowRight" ? later : earlier;
      if (point) this.onSelect(point.node);
    };
  }
}
