// The API's values as people read them, in the units of the command line.

export const MIB = 2 ** 20;
const GIB = 2 ** 30;

export function size(bytes) {
    return Math.abs(bytes) >= 10 * GIB ? `${(bytes / GIB).toFixed(1)} GiB` : `${Math.round(bytes / MIB)} MiB`;
}

export function duration(seconds) {
    if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
    if (seconds < 60) return `${Number(seconds.toPrecision(3))} s`;
    const whole = Math.round(seconds);
    const parts = [[whole / 86400, "d"], [(whole / 3600) % 24, "h"], [(whole / 60) % 60, "min"], [whole % 60, "s"]];
    return parts.filter(([n]) => n >= 1).slice(0, 2).map(([n, unit]) => `${Math.floor(n)} ${unit}`).join(" ");
}

const MOMENT = new Intl.DateTimeFormat(undefined, {
    month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", second: "2-digit", hourCycle: "h23",
});

export function moment(unixTime) {
    return MOMENT.format(unixTime * 1000);
}

export function count(number, noun) {
    return `${number} ${noun}${number === 1 ? "" : "s"}`;
}

export function stateOf(status) {
    return status.state === "parked" && status.strategy === "squeeze" ? "squeezed" : status.state;
}
