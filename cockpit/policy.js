// The form for a VM's overrides. Each of its named fields is a key of the policy.

export class PolicyForm {
    #fields;
    #shown = {};

    constructor(form) {
        this.#fields = [...form.elements].filter(field => field.name);
    }

    #isEdited(field) {
        return field.value.trim() !== (this.#shown[field.name] ?? "");
    }

    /** Only the fields that the user has edited. Null removes an override. */
    changes() {
        const edited = this.#fields.filter(field => this.#isEdited(field));
        return Object.fromEntries(edited.map(field => [field.name, field.value.trim() || null]));
    }

    /** Edited fields keep what was typed, unless they are among the `saved` changes. */
    show(policy, saved = {}) {
        for (const field of this.#fields) {
            const isOverridden = field.name in policy.overrides;
            const effective = policy.effective[field.name];
            const hint = isOverridden ? "as configured" : `as configured: ${effective}`;
            if (!field.options) field.placeholder = hint;
            else if (field.options[0].text !== hint) field.options[0].text = hint;
            if (this.#isEdited(field) && !(field.name in saved)) continue;
            const value = isOverridden ? effective : "";
            if (field.value !== value) field.value = value;
            this.#shown[field.name] = field.value;
        }
    }
}
