// The latest events, kept current by one connection that follows them.

import { call } from "./api.js";
import { html } from "./dom.js";
import { moment } from "./wording.js";

const SHOWN = 10;

export class EventLog {
    #all = [];
    #byVm = new Map();
    #following = null;
    #names = "";
    #onEvent;

    constructor(onEvent) {
        this.#onEvent = onEvent;
    }

    /** Starts again when the VMs are others: one was renamed, or the user gained or lost administrative access. */
    follow(names) {
        if (this.#following && this.#names === JSON.stringify(names)) return;
        this.#following?.abort();
        const following = (this.#following = new AbortController());
        this.#names = JSON.stringify(names);
        this.#all = [];
        this.#byVm.clear();
        call("events", { follow: true }, line => line.event && this.#add(line.event), following.signal).catch(() => {
            if (this.#following === following) this.#following = null;
        });
    }

    #add(event) {
        const latest = (earlier = []) => [event, ...earlier].slice(0, SHOWN);
        this.#all = latest(this.#all);
        this.#byVm.set(event.vm, latest(this.#byVm.get(event.vm)));
        this.#onEvent();
    }

    /** List items, the newest first: of one VM, or of all. */
    items(vm = null) {
        const events = vm === null ? this.#all : (this.#byVm.get(vm) ?? []);
        const heading = event => `${vm === null ? `${event.vm} ` : ""}${event.kind.replaceAll("_", " ")}:`;
        const item = event => html(
            "li",
            {},
            html("time", {}, moment(event.at)),
            html("div", {}, html("b", {}, heading(event)), " ", html("span", {}, event.message)),
        );
        return events.length ? events.map(item) : [html("li", { class: "quiet" }, "None yet.")];
    }
}
