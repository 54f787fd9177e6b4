from repro.run.scheduler import dry_run, request_for

__all__ = ["dry_run", "request_for"]
