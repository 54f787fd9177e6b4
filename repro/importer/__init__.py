"""From the text of a report to a draft case. Pure: it reads no file, runs nothing and asks no index."""
