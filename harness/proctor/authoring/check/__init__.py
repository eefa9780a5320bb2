"""`proctor check` and `proctor lint`: loads tasks, and runs the agents that `proctor_oracle` generates.

commands     Entry points, from paths to reports
lint         Static checks and ignore comments
task_files   Access to the files of a task directory
workbooks    Static checks of a verifier's workbooks
validator    Runs the oracle, the leak search and the mutants
probes       The agents of those runs
step_mutants The mutants of a multi-step task
reformatting Runs the oracle's output files in other formats
leak_report  Inputs and findings of the leak search
leak_search  The search program, which runs inside the sandbox
report       The findings of each task, and their output formats
"""
