// A report's periods as charts. The style sheet stretches them, so their labels are outside the SVG.

import { html, svg } from "./dom.js";
import { MIB, duration, moment, size } from "./wording.js";

const WIDTH = 1000;
const HEIGHT = 100;
const STATES = { parked: "parked", squeezed: "squeezed", would: "would have been parked", awake: "awake" };

/** A column for each period, with the `amounts` that it had in a second one on another. */
function stack(report, periods, amounts, top) {
    const x = time => Math.min(Math.max((time - report.since) / (report.until - report.since) || 0, 0), 1) * WIDTH;
    const outlines = {};
    for (const period of periods.filter(each => each.seconds > 0)) {
        const [left, right] = [period.start, period.start + period.seconds].map(time => x(time).toFixed(1));
        let floor = HEIGHT;
        for (const [name, amount] of Object.entries(amounts(period)).filter(([, each]) => each > 0)) {
            const roof = Math.max(floor - (amount / period.seconds / top) * HEIGHT, 0);
            (outlines[name] ??= []).push(`M${left} ${floor.toFixed(1)}V${roof.toFixed(1)}H${right}V${floor.toFixed(1)}z`);
            floor = roof;
        }
    }
    return Object.entries(outlines).map(([name, parts]) => svg("path", { class: name, d: parts.join("") }));
}

function picture(label, shapes) {
    const attributes = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img" };
    return svg("svg", attributes, svg("title", {}, label), ...shapes);
}

function axis(classes, labels) {
    return html("div", { class: classes }, ...labels.map(label => html("span", {}, label)));
}

function secondsByState(sums) {
    return {
        parked: sums.parked_seconds,
        squeezed: sums.squeezed_seconds,
        would: sums.would_park_seconds,
        awake: sums.awake_seconds - sums.would_park_seconds,
    };
}

export function timeSpent(history) {
    const spent = Object.entries(secondsByState(history)).filter(([, seconds]) => seconds > 0);
    return spent.map(([name, seconds]) => `${STATES[name]} ${duration(seconds)}`).join(", ");
}

export function timeline(report, history) {
    return picture(timeSpent(history) || "Nothing on record", stack(report, history.periods, secondsByState, 1));
}

export function memoryChart(report) {
    const amounts = period => ({ parked: period.saved_byte_seconds, would: period.would_save_byte_seconds });
    const total = period => (period.saved_byte_seconds + period.would_save_byte_seconds) / period.seconds || 0;
    const peak = Math.max(0, ...report.periods.map(total));
    if (!peak) return [html("p", { class: "quiet" }, "No memory was given back in this time.")];
    const step = Math.max(2 * MIB, 2 ** (Math.floor(Math.log2(peak)) - 2));
    const top = Math.ceil(peak / step) * step;
    const grid = svg("path", { class: "grid", d: `M0 0H${WIDTH}M0 ${HEIGHT / 2}H${WIDTH}` });
    const columns = stack(report, report.periods, amounts, top);
    const key = (name, label) => html("span", {}, html("i", { class: name }), label);
    const keys = [key("parked", "Given back"), report.would_save_bytes ? key("would", "Would have been given back") : ""];
    return [
        html(
            "div",
            { class: "chart" },
            axis("axis up", [top, top / 2, 0].map(size)),
            picture(`Memory given back over time, at most ${size(peak)}`, [grid, ...columns]),
            axis("axis", [report.since, report.until].map(moment)),
        ),
        html("p", { class: "legend" }, ...keys),
    ];
}
