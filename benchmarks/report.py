"""The table, the summary and the chart of in_memory.py. `results` is {engine: {workload: row}}."""

import math
from statistics import geometric_mean


def speedups(results, peers):
    """For each workload, the time of the fastest of these peers over ours, and that peer's name."""
    ratios = {}
    for name, ours in results["sharded"].items():
        times = [(results[peer][name]["seconds"], peer) for peer in peers if "error" not in results[peer][name]]
        if times and "error" not in ours:
            ratios[name] = (min(times)[0] / ours["seconds"], min(times)[1])
    return ratios


def table(results, peers, machine):
    ratios = speedups(results, peers)
    lines = [["ms", *results, "first run", "speed-up", "of peak"], ["---", *["--:"] * (len(results) + 3)]]
    for name, ours in results["sharded"].items():
        cells = [rows[name].get("error") or f"{1e3 * rows[name]['seconds']:,.0f}" for rows in results.values()]
        extras = ["", "", ""]
        if name in ratios:
            bound = "flops" if ours["flops"] else "bytes"
            share = ours[bound] / ours["seconds"] / machine[bound]
            extras = [f"{1e3 * ours['first']:,.0f}", f"{ratios[name][0]:.2f}x", f"{share:.0%}"]
        lines.append([name, *cells, *extras])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def summary(results, peers, machine):
    lines = [
        f"- Peak: {machine['bytes'] / 1e9:.0f} GB/s read from memory, {machine['flops'] / 1e9:.0f} GFLOP/s in BLAS."
    ]
    ratios = {name: ratio for name, (ratio, _) in speedups(results, peers).items() if name != "small_steps"}
    if ratios:
        worst = min(ratios, key=ratios.get)
        lines.append(
            f"- Against the fastest peer of each row, without small_steps: geometric mean "
            f"{geometric_mean(ratios.values()):.2f}x, lowest {ratios[worst]:.2f}x ({worst})."
        )
    if "dask-cluster" in peers and (cluster := speedups(results, ["dask-cluster"])):
        mean = geometric_mean(ratio for ratio, _ in cluster.values())
        small = f", small_steps {cluster['small_steps'][0]:.1f}x" if "small_steps" in cluster else ""
        lines.append(
            f"- Against dask-cluster, over the {len(cluster)} rows that it ran: geometric mean {mean:.1f}x{small}."
        )
    return "\n".join(lines)


def chart(results, peers):
    """Bars on a logarithmic scale, from a line where we are level with the fastest peer."""
    ratios = speedups(results, peers)
    level, per_doubling, row, top = 330, 48, 22, 44
    height = top + row * len(ratios) + 28
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{height}" style="font: 12px sans-serif">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="12" y="22" font-size="14">sharded on Ray actors, against the fastest peer of each row</text>',
    ]
    for power in range(-4, 5):
        x, colour = level + power * per_doubling, "#ddd" if power else "#333"
        parts.append(f'<path d="M{x} {top - 6}V{height - 26}" stroke="{colour}"/>')
        label = f"{2**power}x" if power >= 0 else f"1/{2**-power}"
        parts.append(f'<text x="{x}" y="{height - 10}" text-anchor="middle">{label}</text>')
    for position, (name, (ratio, peer)) in enumerate(ratios.items()):
        y, length = top + position * row, per_doubling * max(-4, min(4, math.log2(ratio)))
        colour = "#2a7ab0" if ratio >= 1 else "#d1603d"
        parts += [
            f'<text x="12" y="{y + 12}">{name}</text>',
            f'<rect x="{level + min(0, length):.0f}" y="{y}" width="{abs(length):.0f}" height="16" fill="{colour}"/>',
            f'<text x="{level + max(0, length) + 6:.0f}" y="{y + 12}">{ratio:.2f}x {peer}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
