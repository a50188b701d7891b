// Keeps the page current: at once after an event or an action, and otherwise every few seconds.

import { Unreachable, call } from "./api.js";
import { fill } from "./dom.js";
import { EventLog } from "./events.js";
import { Overview } from "./overview.js";

const POLL_MS = 3000;
const LEAST_PAUSE_MS = 250;
const REPORT_MS = 30000;
// However many events there are, the page asks for reports for at most a part in this many of the time.
const REPORT_SHARE = 20;

const part = id => document.getElementById(id);
const sleep = milliseconds => new Promise(resolve => setTimeout(resolve, milliseconds));
const overview = new Overview(() => refresh());
const log = new EventLog(() => {
    reportDue = 0;
    refresh();
});
let refresh = () => {};
let reportDue = 0;
let reportAllowed = 0;

function showOnly(shown) {
    for (const id of ["loading", "down", "empty", "content"]) part(id).hidden = id !== shown;
}

async function loadReport() {
    const start = performance.now();
    if (start < Math.max(reportDue, reportAllowed)) return;
    const seconds = part("span").value;
    reportDue = start + REPORT_MS;
    try {
        overview.showReport(await call("report", { seconds: Number(seconds) }));
    } catch (error) {
        reportDue = 0;
        throw error;
    }
    if (seconds === part("span").value) reportAllowed = start + (performance.now() - start) * REPORT_SHARE;
}

async function update() {
    try {
        const statuses = await call("status");
        overview.showStatuses(statuses);
        overview.showEvents(log);
        log.follow(statuses.map(status => status.name));
        showOnly(statuses.length ? "content" : "empty");
        await loadReport().finally(() => overview.loadDetails());
        fill(part("trouble"));
    } catch (error) {
        const isDown = error instanceof Unreachable;
        if (isDown) showOnly("down");
        fill(part("down-reason"), isDown && error.message);
        fill(part("trouble"), !isDown && `This page may be out of date: ${error.message}`);
    }
}

part("span").addEventListener("change", () => {
    reportDue = reportAllowed = 0;
    refresh();
});
cockpit.addEventListener("visibilitychange", () => refresh());
for (;;) {
    const asked = new Promise(resolve => (refresh = resolve));
    if (!cockpit.hidden) await update();
    await Promise.all([sleep(LEAST_PAUSE_MS), Promise.race([asked, sleep(POLL_MS)])]);
}
