import { svg } from "../core/dom.js";
import { number } from "../core/format.js";
import { linearTicks, padded } from "./ticks.js";

const [WIDTH, HEIGHT] = [440, 320];
const [LEFT, RIGHT, TOP, BOTTOM] = [68, WIDTH - 16, 8, HEIGHT - 44];

/** Predicted against true values. A perfect model's dots would lie on the diagonal. */
export function predictionsPlot(predictions) {
  const pairs = predictions.true
    .map((truth, row) => [truth, predictions.predicted[row]])
    .filter((pair) => !pair.includes(null));
  const values = pairs.length ? pairs.flat() : [0];
  const [low, high] = padded(Math.min(...values), Math.max(...values));
  const x = (value) => LEFT + ((value - low) / (high - low)) * (RIGHT - LEFT);
  const y = (value) => BOTTOM - ((value - low) / (high - low)) * (BOTTOM - TOP);

  const grid = linearTicks(low, high, 5).map((tick) => [
    svg("path.grid", { d: `M${x(tick)} ${TOP}V${BOTTOM}M${LEFT} ${y(tick)}H${RIGHT}` }),
    svg("text", { x: x(tick), y: BOTTOM + 17, "text-anchor": "middle" }, number(tick, 6)),
    svg("text", { x: LEFT - 7, y: y(tick) + 4, "text-anchor": "end" }, number(tick, 6)),
  ]);
  const dots = pairs.map(([truth, predicted]) => {
    const title = svg("title", `true ${number(truth)}, predicted ${number(predicted)}`);
    return svg("circle", { cx: x(truth), cy: y(predicted), r: 3.5 }, title);
  });
  return svg(
    "svg.scatter",
    {
      viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
      role: "img",
      "aria-label": `Predicted against true, for ${pairs.length} rows`,
    },
    grid,
    svg("path.diagonal", { d: `M${LEFT} ${BOTTOM}L${RIGHT} ${TOP}` }),
    dots,
    svg("text", { x: (LEFT + RIGHT) / 2, y: HEIGHT - 4, "text-anchor": "middle" }, "True"),
    svg("text", { transform: `translate(12 ${(TOP + BOTTOM) / 2}) rotate(-90)`, "text-anchor": "middle" }, "Predicted"),
  );
}
