// What a VM's row says once it is opened.

import { timeSpent } from "./charts.js";
import { html } from "./dom.js";
import { count, duration, size } from "./wording.js";

const TALLIES_SHOWN = 3;

/** Terms and their definitions. There is no `history` before the VM's first report. */
export function facts(status, explanation, history) {
    const top = (tallies = [], unit) => tallies.slice(0, TALLIES_SHOWN).map(each => `${each.what} (${unit(each.amount)})`);
    const wake = status.last_wake;
    const rows = {
        "Memory": [`${size(status.memory_bytes)}, of which ${size(status.resident_bytes)} is in the host's RAM`],
        "Time": [history && timeSpent(history)],
        "Last wake": [wake && `${wake.cause} (${duration(wake.seconds)})`],
        "Woken by": top(history?.woken_by, amount => count(amount, "time")),
        "Kept awake by": top(history?.kept_awake_by, duration),
        "To save more": [history?.advice_reason, history?.advice && html("code", {}, history.advice)],
        "Advice": explanation?.advice ?? [],
        "Notes": status.caveats,
    };
    return Object.entries(rows).flatMap(([term, lines]) => {
        const said = lines.filter(Boolean).map(line => html("div", {}, line));
        return said.length ? [html("dt", {}, term), html("dd", {}, ...said)] : [];
    });
}

export function gateways(status) {
    const item = ({ name, ports, mode, reason }) =>
        html("li", {}, html("b", {}, [name, ...ports].join(" ")), ` ${mode}: ${reason}`);
    const none = "None on record. These are the programs that use the network, and each park looks for them.";
    return status.gateways.length ? status.gateways.map(item) : [html("li", { class: "quiet" }, none)];
}
