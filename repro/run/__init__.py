"""Plans a run, prepares its stacks and schedules its launches. `repro.pipeline` lists these stages in order."""
