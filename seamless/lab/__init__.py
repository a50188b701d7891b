"""Internal. A one-machine data centre for the demo, the tests and the benchmarks. Start at `bring_up`."""
