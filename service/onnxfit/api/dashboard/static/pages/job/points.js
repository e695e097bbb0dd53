// Fetches the points of a job's curves. A resumed job's begin with those of the jobs that it went on from.

import { get } from "../../core/api.js";

const MOST_POINTS = 1500;

/** By name, as {x, y}, where x counts in `unit`. Validation has points only where epochs end. */
export async function fetchCurves(jobId, unit, signal) {
  const query = { earlier: true, max_points: MOST_POINTS };
  const fetch = async (per) => (await get(`jobs/${jobId}/curves`, { per, ...query }, signal)).curves;
  const found = await Promise.all([...new Set(["epoch", unit])].map(fetch));
  return new Map(found.flatMap(Object.entries).map(([name, curve]) => [name, { x: curve[unit], y: curve.value }]));
}
