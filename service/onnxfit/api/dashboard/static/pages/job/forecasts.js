import { LineChart, seriesColour } from "../../charts/line-chart.js";
import { el } from "../../core/dom.js";
import { count } from "../../core/format.js";
import { card } from "../../parts/frames.js";

/** The latest measured steps of a few series, with the forecasts for them. */
export function forecastsCard({ spec, result: { forecasts, measured_on } }, signal) {
  if (!forecasts?.length) return null;
  const { horizon } = spec.window;
  const reach = horizon > 1 ? `Each forecast covers ${count(horizon, "step")}` : "Each forecast is one step ahead";
  const seen = measured_on === "train" ? "that trained on these steps" : "that never saw these steps";
  return card("Forecasts", [
    el("p.muted", `${reach}, by weights ${seen}.`),
    el(
      "div.forecasts",
      forecasts.map((forecast) => figure(forecast, signal)),
    ),
  ]);
}

function figure({ series, target, times, true: truth, predicted }, signal) {
  const title = series === null ? target : `${target} of ${series}`;
  const chart = new LineChart(`Forecasts of ${title}`, signal);
  const x = times.map((_, step) => step);
  const lines = [
    { label: "True", colour: seriesColour(0), x, y: truth },
    { label: "Forecast", colour: seriesColour(1), x, y: predicted },
  ];
  chart.show({ series: lines, names: times });
  return el("figure", el("figcaption", title), chart.element);
}
