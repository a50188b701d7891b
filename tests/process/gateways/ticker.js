// Like ticker.py, with no heartbeats.
let ticks = 0;
setInterval(() => ticks++, 50);
require("net").createServer((link) => {
  link.on("data", () => link.write(`${Number(process.hrtime.bigint()) / 1e9} ${ticks}\n`));
  link.on("error", () => {});
}).listen(7000, "0.0.0.0");
