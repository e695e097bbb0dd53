// Curves on one pair of axes, drawn by uPlot, with a legend that reads out the values at the cursor.

import { el, fill } from "../core/dom.js";
import { number, whole } from "../core/format.js";
import { linearTicks, logTicks, padded } from "./ticks.js";

const DARK = matchMedia("(prefers-color-scheme: dark)");
const FONT = "12px Inter, system-ui, sans-serif";
const MOST_DOTS = 30;

const themed = (name) => () => getComputedStyle(document.documentElement).getPropertyValue(name);

export const seriesColour = (index) => `--series-${(index % 8) + 1}`;

export class LineChart {
  #area = el("div.plot", { tabindex: 0, role: "img", onkeydown: (event) => this.#moveCursor(event) });
  #legend = el("div.legend");
  #hidden = new Set();
  #plot = null;
  #layout = "";
  #view;
  #values;

  constructor(label, signal) {
    this.#area.ariaLabel = `${label}. The arrow keys move along the curves.`;
    this.element = el("div.chart", this.#legend, this.#area);
    const observer = new ResizeObserver(() => this.#plot?.setSize(this.#size()));
    observer.observe(this.#area);
    DARK.addEventListener("change", () => this.#plot?.redraw(), { signal });
    signal.addEventListener("abort", () => {
      observer.disconnect();
      this.#plot?.destroy();
    });
  }

  /** `series` are {label, colour, x, y}. A log axis is used only if all values are above 0. `names` label each x. */
  show({ series, unit, names, log = false, fromZero = false, format = number }) {
    const isLog = log && series.every(({ y }) => y.every((value) => value === null || value > 0));
    const [xs, ...values] = uPlot.join(series.map(({ x, y }) => [x, y]));
    // uPlot's own log scale reaches only so far, and a loss that diverges goes further.
    const data = [xs, ...(isLog ? values.map((ys) => ys.map((value) => value && Math.log10(value))) : values)];
    const layout = JSON.stringify([series.map(({ label }) => label), unit, isLog]);
    this.#view = { series, unit, names, isLog, fromZero, format };
    this.#values = values;
    this.element.dataset.scale = isLog ? "log" : "linear";
    if (layout !== this.#layout) {
      this.#layout = layout;
      this.#plot?.destroy();
      this.#buildLegend();
      this.#plot = new uPlot(this.#options(), data, this.#area);
    } else if (this.#isZoomed()) {
      this.#plot.setData(data, false);
      this.#plot.redraw();
    } else {
      this.#plot.setData(data);
    }
    this.#readOut(this.#plot);
  }

  #size() {
    return { width: this.#area.clientWidth || 300, height: this.#area.clientHeight || 150 };
  }

  #isZoomed() {
    const { data, scales } = this.#plot;
    return scales.x.min > data[0][0] || scales.x.max < data[0].at(-1);
  }

  #options() {
    const { series, names, isLog } = this.#view;
    const tickWidth = names ? 40 + 14 * names[0].length : 100;
    const axis = {
      font: FONT,
      stroke: themed("--muted"),
      ticks: { show: false },
      grid: { stroke: themed("--grid"), width: 1 },
    };
    const xAxis = {
      size: 26,
      splits: (plot, _, low, high) => linearTicks(low, high, Math.max(2.5, plot.width / tickWidth), 1),
      values: (_, ticks) => ticks.map((tick) => (names ? nameAt(names, tick) : whole(tick))),
    };
    const yAxis = {
      size: (_, labels) => 14 + 7 * Math.max(4, ...(labels ?? []).map((label) => label.length)),
      splits: (plot, _, low, high) => (isLog ? logTicks : linearTicks)(low, high, Math.max(3.5, plot.height / 50)),
      values: (_, ticks) => tickLabels(isLog ? ticks.map((tick) => 10 ** tick) : ticks, this.#view.format),
    };
    const lines = series.map(({ colour }, index) => ({
      show: !this.#hidden.has(series[index].label),
      stroke: themed(colour),
      width: 2,
      points: { size: 5, fill: themed(colour), show: () => this.#view.series[index].x.length <= MOST_DOTS },
    }));
    return {
      ...this.#size(),
      padding: [8, 16, 0, 0],
      legend: { show: false },
      cursor: { y: false, points: { size: 8 } },
      scales: {
        x: { time: false, range: (_, low, high) => (low === high ? [low - 1, high + 1] : [low, high]) },
        y: { range: (_, low, high) => padded(this.#view.fromZero ? 0 : (low ?? 0), high ?? 0) },
      },
      axes: [
        { ...axis, ...xAxis },
        { ...axis, ...yAxis },
      ],
      series: [{}, ...lines],
      hooks: { setCursor: [(plot) => this.#readOut(plot)] },
    };
  }

  #buildLegend() {
    const entries = this.#view.series.map(({ label, colour }, index) => {
      const toggle = () => {
        const show = this.#hidden.delete(label);
        if (!show) this.#hidden.add(label);
        entry.ariaPressed = String(show);
        this.#plot.setSeries(index + 1, { show });
      };
      const attributes = { type: "button", "aria-pressed": String(!this.#hidden.has(label)), onclick: toggle };
      const entry = el(
        "button",
        attributes,
        el("i.swatch", { "--colour": `var(${colour})` }),
        el("span", label),
        el("b"),
      );
      return entry;
    });
    fill(this.#legend, entries, el("span.place"));
  }

  /** Each curve's latest value up to the cursor, or with no cursor, up to the end. */
  #readOut(plot) {
    const xs = plot.data[0];
    const at = Math.min(plot.cursor.idx ?? Infinity, xs.length - 1);
    this.#legend.querySelectorAll("b").forEach((readout, index) => {
      const value = this.#values[index].findLast((each, place) => place <= at && each !== undefined);
      readout.textContent = value === null ? "not finite" : this.#view.format(value);
    });
    const { unit, names } = this.#view;
    this.#legend.lastChild.textContent = at < 0 ? "" : (names?.[xs[at]] ?? `${unit} ${whole(xs[at])}`);
  }

  #moveCursor(event) {
    const xs = this.#plot?.data[0] ?? [];
    const at = this.#plot?.cursor.idx ?? xs.length - 1;
    const next = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: xs.length - 1 }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    if (next in xs) this.#plot.setCursor({ left: this.#plot.valToPos(xs[next], "x"), top: 0 });
  }
}

/** The first and the last are left out, since half of a long name would lie outside the chart. */
const nameAt = (names, x) => (x > 0 && x < 0.95 * names.length ? names[x] : "");

/** In a narrow range, the usual number of digits would make the labels alike. */
function tickLabels(ticks, format) {
  const labels = ticks.map((tick) => format(tick));
  return new Set(labels).size === labels.length ? labels : ticks.map((tick) => number(tick, 8));
}
