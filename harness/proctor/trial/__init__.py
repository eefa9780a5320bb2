"""One trial, from sandbox start to stored result. Start reading at `run.execute_trial`."""
