from repro.report.markdown import bisected_text as bisected_text
