// One VM's row. It lives as long as the VM, so that an update takes neither the focus nor what is being typed.

import { call } from "./api.js";
import { timeline } from "./charts.js";
import { facts, gateways } from "./details.js";
import { fill, html } from "./dom.js";
import { PolicyForm } from "./policy.js";
import { duration, size, stateOf } from "./wording.js";

export class VmRow {
    element = document.getElementById("vm").content.firstElementChild.cloneNode(true);
    #policy = new PolicyForm(this.#part("policy"));
    #name;
    #refresh;
    #status;
    #history;
    #actions = 0;

    constructor(name, refresh) {
        this.#name = this.element.dataset.name = name;
        this.#refresh = refresh;
        fill(this.#part("name"), name);
        this.#part("park").ariaLabel = `Park ${name}`;
        this.#part("wake").ariaLabel = `Wake ${name}`;
        this.#part("name").addEventListener("click", () => this.#toggle());
        this.#on("park", "click", () => this.#park());
        this.#on("wake", "click", () => this.#wake());
        this.#on("hold", "submit", () => this.#hold(Number(this.#part("hold").elements.seconds.value)));
        this.#on("release", "click", () => this.#hold(0));
        this.#on("policy", "submit", () => this.#savePolicy());
    }

    get #isOpen() {
        return !this.#part("details").hidden;
    }

    #part(name) {
        return this.element.querySelector(`.${name}`);
    }

    #call(op, fields = {}, onLine = undefined) {
        return call(op, { vm: this.#name, ...fields }, onLine);
    }

    #toggle() {
        this.#part("details").hidden = this.#isOpen;
        this.#part("name").setAttribute("aria-expanded", this.#isOpen);
        this.#refresh();
    }

    /** The row shows what `action` returns or throws, unless another has been started since. */
    #on(part, type, action) {
        this.#part(part).addEventListener(type, async event => {
            event.preventDefault();
            if (event.currentTarget.getAttribute("aria-disabled") === "true") return;
            const number = ++this.#actions;
            this.#say("Working…");
            const outcome = await action().then(text => [text], error => [error.message, true]);
            if (number === this.#actions) this.#say(...outcome);
            this.#refresh();
        });
    }

    #say(text, isFailure = false) {
        this.#part("outcome").classList.toggle("failure", isFailure);
        fill(this.#part("outcome"), text);
    }

    async #park() {
        await this.#call("park", {}, line => line.progress && this.#say(`Parking: ${line.progress.message}`));
        return "Parked.";
    }

    async #wake() {
        await this.#call("wake");
        return "Woken.";
    }

    async #hold(seconds) {
        await this.#call("keep_awake", { seconds, reason: "a request in Cockpit" });
        return seconds ? `It is kept awake for ${duration(seconds)}.` : "It may be parked again.";
    }

    async #savePolicy() {
        const changes = this.#policy.changes();
        if (!Object.keys(changes).length) return "Nothing has changed.";
        const policy = await this.#call("policy", { changes });
        this.#policy.show(policy, changes);
        const values = Object.keys(changes).map(key => `${key} is ${policy.effective[key]}`);
        return [`Saved: ${values.join(", ")}.`, ...policy.warnings.map(warning => warning.detail)].join(" ");
    }

    showStatus(status) {
        // The outcome of an action is no news once the VM has gone on to another state.
        const stale = { "Parked.": status.state === "running", "Woken.": status.state === "parked" };
        if (status.state !== this.#status?.state && stale[this.#part("outcome").textContent] === true) this.#say("");
        this.#status = status;
        const badge = state => html("span", { class: "badge", "data-state": state }, state);
        fill(this.#part("state"), badge(stateOf(status)), status.observed && badge("observed"));
        fill(this.#part("freed"), status.freed_bytes > 0 && `${size(status.freed_bytes)} given back`);
        fill(this.#part("obstacle"), status.problem || (status.obstacle && `Cannot be parked: ${status.obstacle}`));
        // Unlike `disabled`, this leaves the focus on a button that has just been pressed.
        this.#part("park").setAttribute("aria-disabled", !["running", "squeezed"].includes(stateOf(status)));
        this.#part("wake").setAttribute("aria-disabled", !["parking", "parked", "failed"].includes(status.state));
    }

    showHistory(report, history) {
        this.#history = history;
        fill(this.#part("timeline"), history && timeline(report, history));
    }

    showEvents(log) {
        if (this.#isOpen) fill(this.#part("events"), ...log.items(this.#name));
    }

    async loadDetails() {
        if (!this.#isOpen) return;
        const [explanation, policy] = await Promise.all([this.#call("why"), this.#call("policy")]);
        this.#policy.show(policy);
        fill(this.#part("why"), explanation.reason);
        fill(this.#part("facts"), ...facts(this.#status, explanation, this.#history));
        fill(this.#part("gateways"), ...gateways(this.#status));
    }

    filter(words) {
        const text = `${this.#name} ${stateOf(this.#status)} ${this.#status.observed ? "observed" : ""}`.toLowerCase();
        this.element.hidden = !words.every(word => text.includes(word));
    }
}
