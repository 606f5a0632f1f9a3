"""Draws time and bandwidth against size, with gnuplot."""

import subprocess
from pathlib import Path

SCRIPT = """
set terminal svg size 900, 380 font "sans-serif,13" background "white"
set output "{output}"
set multiplot layout 1, 2 title "{title}"
set logscale x 2
set xrange [1:2**26]
set xtics ("1" 1, "32" 32, "1K" 2**10, "32K" 2**15, "1M" 2**20, "32M" 2**25)
set xlabel "Bytes"
set key top left reverse Left
set grid
set logscale y
set ylabel "Time, one way (µs)"
plot {times}
unset logscale y
unset key
set ylabel "Bandwidth (GB/s)"
plot {bandwidths}
"""
STYLES = {"Weftlink": 'linewidth 3 linecolor "#d62728"', "floor": 'dashtype 2 linewidth 2 linecolor "black"'}


def draw(output: Path, title: str, curves: dict[str, dict[int, float]]) -> None:
    """Each curve has microseconds by size."""
    blocks = "".join(
        f"$curve{index} << END\n" + "".join(f"{size} {micros}\n" for size, micros in curve.items()) + "END\n"
        for index, curve in enumerate(curves.values())
    )

    def lines(value: str) -> str:
        return ", ".join(
            f'$curve{index} using 1:({value}) with lines {STYLES.get(name, "")} title "{name}"'
            for index, name in enumerate(curves)
        )

    script = SCRIPT.format(output=output.name, title=title, times=lines("$2"), bandwidths=lines("$1 / $2 / 1e3"))
    subprocess.run(["gnuplot"], input=blocks + script, text=True, cwd=output.parent, check=True)
