// Where an axis gets its marks.

/** Round values from `low` to `high`, about `wanted` of them. */
export function linearTicks(low, high, wanted, smallestStep = 0) {
  const rough = (high - low) / wanted;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(smallestStep, power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.7));
  const first = Math.ceil(low / step);
  const length = Math.floor(high / step) - first + 1;
  return Array.from({ length }, (_, index) => (first + index) * step + 0); // adding 0 turns -0 into 0
}

/** The same for a log axis. Its bounds and its ticks are exponents of ten. */
export function logTicks(low, high, wanted) {
  const decades = high - low;
  if (decades < 1) return linearTicks(10 ** low, 10 ** high, wanted).map(Math.log10);
  if (decades > wanted * 0.6) return linearTicks(low, high, wanted, 1);
  return linearTicks(Math.floor(low), high, wanted * 2, 1)
    .flatMap((exponent) => [1, 2, 5].map((factor) => exponent + Math.log10(factor)))
    .filter((tick) => tick >= low && tick <= high);
}

/** Bounds with room around them, even for a constant. */
export function padded(low, high) {
  const size = Math.max(Math.abs(low), Math.abs(high));
  const room = high - low > size * 1e-6 ? (high - low) * 0.06 : size * 0.1 || 1;
  return [low - room, high + room];
}
