"""`repro bisect` and `repro shrink`. Each is a pure search over a probe, which runs one version of a case."""
