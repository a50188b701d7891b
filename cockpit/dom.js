// Strings may quote a guest, so they only ever become text nodes and attribute values, never markup.

function build(node, attributes, children) {
    for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
    node.append(...children);
    return node;
}

export function html(tag, attributes = {}, ...children) {
    return build(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
    return build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Leaves alone the children that are already right, so that an update keeps what the user has selected. */
export function fill(parent, ...children) {
    const nodes = children.filter(Boolean).map(child => (child instanceof Node ? child : new Text(child)));
    nodes.forEach((node, index) => {
        const old = parent.childNodes[index];
        if (!old) parent.append(node);
        else if (!old.isEqualNode(node)) old.replaceWith(node);
    });
    while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}
