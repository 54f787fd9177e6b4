"""What all of the host needs: errors, folders, wording, and reading the YAML that people write."""
