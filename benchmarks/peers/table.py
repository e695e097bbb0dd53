"""The results as Markdown."""

from statistics import median

from benchmarks.peers.contestants import BASELINE, CONTESTANTS

_COLUMNS = ["", "a step", "speed over the loop", "GFLOP/s", "of peak", "compiling", "peak memory", "final loss"]


def heading(machine, threads, rounds):
    peaks = [f"{rate / 1e9:,.0f} GFLOP/s in {kind} ({by})" for kind, (rate, by) in machine["peaks"].items()]
    lines = [f"{machine['name']}, torch {machine['torch']}, threads: {threads}, rounds: {rounds}."]
    lines += [f"Peak rate of a large matrix product: {', '.join(peaks)}."] if peaks else []
    return "\n".join([*lines, "Times are medians, and speeds are median (range).", ""])


def workload(case, entries, peak_rate):
    recipe, flops, baseline = case.recipe, case.flops(), entries[BASELINE].rounds
    lines = [f"### {case.name}: {recipe.title}", ""]
    if flops:
        lines.append(
            f"A step has {_figure(flops / 1e6)} MFLOP of products: {_time(flops / peak_rate)} at the peak rate."
        )
    if baseline:
        first, last = baseline[0].losses[0], baseline[0].losses[-1]
        ran = [CONTESTANTS[each.name] for each in entries.values() if each.rounds and each.rounds[0].same_maths]
        looser = "".join(
            f", {each.title} within {each.tolerance:.1%}" for each in ran if each.tolerance > recipe.tolerance
        )
        lines.append(
            f"The loss goes from {first:.5g} in epoch 1 to {last:.5g} in epoch {recipe.epochs}, which ends at step "
            f"{recipe.epochs * recipe.steps_per_epoch:,}. Losses must agree within {recipe.tolerance:.1%}{looser}."
        )
    rows = [_COLUMNS, ["---"] * len(_COLUMNS), *(_row(each, baseline, flops, peak_rate) for each in entries.values())]
    lines += ["", *(f"| {' | '.join(row)} |" for row in rows), ""]
    notes = [f"- {CONTESTANTS[each.name].title}: {note}" for each in entries.values() for note in _notes(each)]
    return "\n".join([*lines, *notes, ""] if notes else lines)


def _notes(entry):
    said = [entry.unable, *(each.note for each in entry.rounds), entry.failure and f"**FAILED**: {entry.failure}"]
    return [f"{note.rstrip('.')}." for note in dict.fromkeys(said) if note]


def _row(entry, baseline, flops, peak_rate):
    title = CONTESTANTS[entry.name].title
    if not entry.rounds:
        return [title, *["-"] * (len(_COLUMNS) - 1)]
    first, step = entry.rounds[0], median(each.step_seconds for each in entry.rounds)
    ratios = [peer.step_seconds / own.step_seconds for peer, own in zip(baseline, entry.rounds, strict=False)]
    speed = f"{median(ratios):.3g}x ({min(ratios):.3g} to {max(ratios):.3g})" if ratios else "-"
    on_device = f", {first.device_bytes / 2**20:,.0f} on the GPU" if first.device_bytes else ""
    return [
        title,
        _time(step),
        "1" if entry.name == BASELINE else speed,
        *([_figure(flops / step / 1e9), f"{flops / step / peak_rate:.1%}"] if flops else ["-", "-"]),
        _compiling(entry),
        f"{first.peak_bytes / 2**20:,.0f} MiB{on_device}",  # a later round would count what resetting it took
        "not finite" if first.losses[-1] is None else f"{first.losses[-1]:.6g}",
    ]


def _compiling(entry):
    """How much longer the first round took to start than a later one."""
    if not CONTESTANTS[entry.name].cache:
        return "-"
    first, *later = (each.start_seconds for each in entry.rounds)
    seconds = f"{max(0.0, first - min(later)):.1f} s" if later else f"under {first:.1f} s"
    return f"cached, {seconds}" if entry.cached else seconds


def _time(seconds):
    return f"{_figure(seconds * 1e6)} µs" if seconds < 1e-3 else f"{_figure(seconds * 1e3)} ms"


def _figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
