"""Telling what has changed in the code since a run last trained."""

from runner.store.provenance.copies import changed_files, listed
from runner.store.record import Code, RunRecord


def last_code(record: RunRecord) -> Code | None:
    """None for a run from before code was recorded."""
    return record["resumes"][-1].get("code") if record.get("resumes") else record.get("code")


def code_notice(record: RunRecord, home: str, stored: bool, choice: str) -> str | None:
    """`choice` is how the caller would ask for the stored code."""
    if not ((code := last_code(record)) and (changed := changed_files(code["files"], home))):
        return None
    used = "The stored code is used." if stored else f"Today's code is used; {choice} uses the run's own copy."
    return f"The code has changed since the run last trained: {listed(changed)}. {used}"
