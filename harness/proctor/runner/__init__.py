"""Operations on whole runs: run, regrade, merge, task selection and machine diagnostics."""
