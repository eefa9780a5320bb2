"""The exception hierarchy. Each message names the invalid parameter or file, and the remedy.

ProctorError
    UsageError              exit code 2: no trial ran
        TaskFileError
    UnsupportedTaskError    the trial's status is `skipped`
    TrialError              the trial's status is `error`, and it has no reward
        VerifierError       as TrialError, caused by a defect in the task's verifier
        MachineError        as TrialError, unless another cluster node can run the trial
            SandboxError    as MachineError, after the retries are exhausted
    TrialCancelledError     the trial's status is `cancelled`
    AgentViolationError     the trial's status is `failed`
"""


class ProctorError(Exception):
    """The base class of every exception that Proctor raises intentionally."""


class UsageError(ProctorError):
    """The options are invalid, or this machine cannot run the command."""


class TaskFileError(UsageError):
    """A task, suite or agent file is invalid or unreadable."""


class UnsupportedTaskError(ProctorError):
    """The task requires a feature that the sandbox does not support."""


class TrialError(ProctorError):
    """The harness, image, model provider, judge or verifier failed."""


class VerifierError(TrialError):
    """The task's verifier script wrote no valid reward, or its tests could not run."""

    is_explained_by_agent_work = False
    """Whether the same run showed that the agent's work is wrong, such as by a failed test."""


class MachineError(TrialError):
    """This machine cannot run the trial, but another machine might."""


class SandboxError(MachineError):
    """The engine or a sandbox failed independently of the agent, so the trial can be retried."""


class TrialCancelledError(ProctorError):
    """The run cancelled the trial before grading."""


class AgentViolationError(ProctorError):
    """The agent exceeded a limit or tampered with grading."""
