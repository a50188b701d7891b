// Everything that the page shows while the daemon answers.

import { memoryChart } from "./charts.js";
import { fill, html } from "./dom.js";
import { VmRow } from "./vm.js";
import { size } from "./wording.js";

const part = id => document.getElementById(id);
const byName = new Intl.Collator(undefined, { numeric: true }).compare;

function figures(statuses, report) {
    const parked = statuses.filter(status => status.state === "parked").length;
    const all = [
        [size(statuses.reduce((sum, status) => sum + status.freed_bytes, 0)), "given back now"],
        [`${parked} of ${statuses.length}`, "parked or squeezed"],
        report && [size(report.saved_bytes), "given back on average"],
        report?.would_save_bytes && [size(report.would_save_bytes), "more if the observed VMs were parked"],
        report?.most_awake_bytes && [report.more_vms, "more of these VMs would fit"],
    ];
    return all.filter(Boolean).map(([value, label]) => html("p", { class: "card" }, html("b", {}, value), ` ${label}`));
}

export class Overview {
    #rows = new Map();
    #statuses = [];
    #report = null;
    #refresh;

    constructor(refresh) {
        this.#refresh = refresh;
        part("filter").addEventListener("input", () => this.#filter());
    }

    showStatuses(statuses) {
        this.#statuses = [...statuses].sort((one, other) => byName(one.name, other.name));
        const names = new Set(statuses.map(status => status.name));
        for (const [name, row] of [...this.#rows].filter(([each]) => !names.has(each))) {
            row.element.remove();
            this.#rows.delete(name);
        }
        this.#statuses.forEach((status, index) => {
            if (!this.#rows.has(status.name)) {
                this.#rows.set(status.name, new VmRow(status.name, this.#refresh));
                part("vms").insertBefore(this.#rows.get(status.name).element, part("vms").children[index] ?? null);
            }
            this.#rows.get(status.name).showStatus(status);
        });
        fill(part("figures"), ...figures(statuses, this.#report));
        this.#filter();
    }

    showReport(report) {
        this.#report = report;
        fill(part("figures"), ...figures(this.#statuses, report));
        fill(part("memory"), ...memoryChart(report));
        const histories = new Map(report.vms.map(history => [history.name, history]));
        for (const [name, row] of this.#rows) row.showHistory(report, histories.get(name));
    }

    showEvents(log) {
        fill(part("events"), ...log.items());
        for (const row of this.#rows.values()) row.showEvents(log);
    }

    /** One VM after another, since a tenant may have only so many connections. */
    async loadDetails() {
        for (const row of this.#rows.values()) await row.loadDetails();
    }

    #filter() {
        const words = part("filter").value.toLowerCase().split(/\s+/);
        for (const row of this.#rows.values()) row.filter(words);
        part("no-match").hidden = [...this.#rows.values()].some(row => !row.element.hidden);
    }
}
