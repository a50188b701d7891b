// The daemon's API, through Cockpit's bridge. The daemon takes the caller's rights from the socket.

const SOCKET = cockpit.manifests.seamless.config.socket;

export class Unreachable extends Error {}

function explain(problem) {
    if (problem === "not-found") return `Nothing listens on ${SOCKET}.`;
    if (problem === "access-denied") return `You may not open ${SOCKET}.`;
    return `The connection to ${SOCKET} ended${problem ? ` (${problem})` : ""}.`;
}

/** One request. `onLine` gets each line that comes before the result. After `signal`, it resolves to null. */
export function call(op, fields = {}, onLine = () => {}, signal = null) {
    return new Promise((resolve, reject) => {
        const channel = cockpit.channel({ payload: "stream", unix: SOCKET, binary: true, superuser: "try" });
        const decoder = new TextDecoder();
        let unfinished = "";
        const end = (settle, value) => {
            settle(value);
            channel.close();
        };
        channel.addEventListener("message", (_event, bytes) => {
            const lines = decoder.decode(bytes, { stream: true }).split("\n");
            lines[0] = unfinished + lines[0];
            unfinished = lines.pop();
            for (const line of lines.map(text => JSON.parse(text))) {
                if ("result" in line) end(resolve, line.result);
                else if ("error" in line) end(reject, new Error(line.error.message));
                else onLine(line);
            }
        });
        channel.addEventListener("control", (_event, { command }) => command === "done" && channel.close());
        channel.addEventListener("close", (_event, { problem }) => reject(new Unreachable(explain(problem))));
        signal?.addEventListener("abort", () => end(resolve, null));
        channel.send(new TextEncoder().encode(`${JSON.stringify({ version: 1, op, ...fields })}\n`));
    });
}
