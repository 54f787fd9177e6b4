"""Tests that open the HTML reports in Chromium."""
