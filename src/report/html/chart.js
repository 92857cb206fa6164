// A canvas with a tooltip, which follows the device pixel ratio, its own size and the theme.
import { getElement, setChildren } from "./dom.js";
/** @import { Child } from "./dom.js" */

/** @typedef {{text: string, left: number, right: number}} AxisSpan */

const FONT_SIZE = 10; // pixels
export const LABEL_ANGLE = (38 * Math.PI) / 180;

/** @param {string} layer */
export function shortenLayerName(layer) {
  return layer.slice(layer.lastIndexOf(".") + 1);
}

export class Chart {
  /** @param {string} id @param {() => void} paint */
  constructor(id, paint) {
    this.canvas = /** @type {HTMLCanvasElement} */ (getElement(id));
    this.context = /** @type {CanvasRenderingContext2D} */ (this.canvas.getContext("2d"));
    this.paint = paint;
    this.width = 0;
    this.height = 0;
    /** @type {Record<string, string>} */
    this.colors = {};
    new ResizeObserver(() => this.redraw()).observe(this.canvas);
    this.canvas.addEventListener("pointerleave", () => this.hideTooltip());
    this.canvas.addEventListener("blur", () => this.hideTooltip());
  }

  redraw() {
    const style = getComputedStyle(this.canvas);
    for (const name of ["panel", "stripe", "line", "text", "dim", "accent", "origin", "inherited", "warning", "pass"])
      this.colors[name] = style.getPropertyValue(`--${name}`);
    this.colors.error = this.colors.inherited;
    this.width = this.canvas.clientWidth;
    this.height = this.canvas.clientHeight;
    this.canvas.width = this.width * devicePixelRatio;
    this.canvas.height = this.height * devicePixelRatio;
    this.context.scale(devicePixelRatio, devicePixelRatio);
    this.context.font = `${FONT_SIZE}px ${style.fontFamily}`;
    this.context.textBaseline = "middle";
    this.paint();
  }

  /** @param {string} color @param {number} x @param {number} y @param {number} width @param {number} height */
  drawBox(color, x, y, width, height, opacity = 1) {
    this.context.fillStyle = this.colors[color];
    this.context.globalAlpha = opacity;
    this.context.fillRect(x, y, width, height);
    this.context.globalAlpha = 1;
  }

  /** @param {string} text @param {number} x @param {number} y @param {CanvasTextAlign} align */
  drawLabel(text, x, y, align = "center", color = "dim") {
    this.context.fillStyle = this.colors[color];
    this.context.textAlign = align;
    this.context.fillText(text, x, y);
  }

  /** @param {string} text */
  measureText(text) {
    return this.context.measureText(text).width;
  }

  /**
   * Draws horizontal axis labels. Skips a word that is wider than its span, and a label that would overlap another.
   * @param {AxisSpan[]} spans
   * @param {number} y
   */
  drawAxisLabels(spans, y) {
    let previousRight = -Infinity;
    for (const { text, left, right } of spans) {
      const middle = (left + right) / 2,
        width = this.measureText(text);
      if (!this.fitsHorizontally(text, right - left) || middle - width / 2 < previousRight + 5) continue;
      this.drawLabel(text, middle, y);
      previousRight = middle + width / 2;
    }
  }

  /**
   * A layer number may extend beyond its span.
   * @param {string} text
   * @param {number} spanWidth
   */
  fitsHorizontally(text, spanWidth) {
    return /^\d+$/.test(text) || this.measureText(text) < spanWidth;
  }

  /**
   * Draws axis labels at LABEL_ANGLE, each ending at the middle of its span. Skips those that would overlap.
   * @param {AxisSpan[]} spans
   * @param {number} y
   */
  drawSlantedLabels(spans, y) {
    let previousMiddle = -Infinity;
    for (const { text, left, right } of spans) {
      const middle = (left + right) / 2;
      if ((middle - previousMiddle) * Math.sin(LABEL_ANGLE) < FONT_SIZE) continue;
      this.context.save();
      this.context.translate(middle, y);
      this.context.rotate(-LABEL_ANGLE);
      let label = text;
      const maxWidth = Math.min(middle / Math.cos(LABEL_ANGLE), (this.height - y) / Math.sin(LABEL_ANGLE));
      while (label.length > 2 && this.measureText(label) > maxWidth) label = `${label.slice(0, -2)}…`;
      this.drawLabel(label, 0, 0, "right");
      this.context.restore();
      previousMiddle = middle;
    }
  }

  /**
   * Draws the shape that MARKS has for `grade`, or a dot for "pass".
   * @param {string} grade
   * @param {number} x
   * @param {number} y
   * @param {number} radius
   */
  drawMarker(grade, x, y, radius, color = grade) {
    const context = this.context;
    /** @param {number[][]} corners */
    const tracePath = (...corners) =>
      corners.forEach(([dx, dy], i) => context[i ? "lineTo" : "moveTo"](x + dx * radius, y + dy * radius));
    context.fillStyle = context.strokeStyle = this.colors[color];
    context.lineWidth = 1.2;
    context.beginPath();
    if (grade === "pass") context.arc(x, y, radius * 0.7, 0, 2 * Math.PI);
    else if (grade === "warning") tracePath([0, -1.3], [1.3, 1], [-1.3, 1]);
    else if (grade === "origin") tracePath([0, -1.4], [1.4, 0], [0, 1.4], [-1.4, 0]);
    else {
      tracePath([-1, -1], [1, 1]);
      tracePath([-1, 1], [1, -1]);
      return context.stroke();
    }
    context.fill();
  }

  /**
   * @param {number} x
   * @param {number} y  in canvas coordinates
   * @param {Child[]} children
   */
  showTooltip(x, y, ...children) {
    const tooltip = setChildren(getElement("tooltip"), ...children),
      bounds = this.canvas.getBoundingClientRect();
    tooltip.hidden = false;
    tooltip.style.left = "0";
    tooltip.style.left = `${Math.max(4, Math.min(bounds.left + x + 12, innerWidth - tooltip.offsetWidth - 20))}px`;
    tooltip.style.top = `${bounds.top + y + 16}px`;
  }

  hideTooltip() {
    getElement("tooltip").hidden = true;
  }
}
