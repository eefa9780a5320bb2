// A run's tasks as rows: their order, their filters, and the navigation between their failures.

/** The task table's search query and filters. They also restrict navigation between failures. */
let activeFilters = {};
let cachedTaskRows;

const isFailure = (status) => status === "failed" || status === "error";
const isMultiAgentRun = () => pageData.agents.length > 1;
const hasFailedTrial = (outcome) => outcome.trials.some(([, status]) => isFailure(status));
const hasTrialWithStatus = (outcome, expectedStatus) =>
  outcome.trials.some(([, status]) => status === expectedStatus);
const isFlaky = (outcome) => hasTrialWithStatus(outcome, "passed") && hasTrialWithStatus(outcome, "failed");
const buildTrialFragment = (row, agent, attempt) =>
  buildFragment({ task: row.key, agent: agent.name, attempt });

/** Convert the trials of `outcome` from their compact array form to objects. */
function parseTrials(outcome) {
  return outcome.trials.map(([attempt, status, partIndex, latencyMs, costUsd]) => ({
    attempt,
    status,
    partIndex,
    latencyMs,
    costUsd,
  }));
}

const parseAllTrials = ({ trials, confirmations = [] }) =>
  parseTrials({ trials: [...trials, ...confirmations] });

/** Return the sort key of `outcome`: regressions first, then by status, with unstable passes before passes. */
function rankOutcome(outcome) {
  if (outcome.mark === "regressed") return -1;
  const rank = STATUSES.indexOf(outcome.status);
  return outcome.status === "passed" && hasFailedTrial(outcome) ? rank - 0.5 : rank;
}

/** Return one row per task, each with one outcome per agent, sorted by the lowest outcome rank. */
function getTaskRows() {
  function buildRow(task, index) {
    const outcomes = pageData.agents.map((agent) => agent.tasks[index]);
    return { ...task, index, outcomes, rank: Math.min(...outcomes.map(rankOutcome)) };
  }
  cachedTaskRows ??= pageData.tasks.map(buildRow).sort((left, right) => left.rank - right.rank);
  return cachedTaskRows;
}

/** Test `row` against `outcomeFilter`: a status, a baseline mark, "flaky", "differs" or "suspect". */
function hasOutcome(row, outcomeFilter) {
  if (outcomeFilter === "suspect") return getSuspectTasks().has(row.key);
  if (outcomeFilter === "differs")
    return row.outcomes.some(({ status }) => status !== row.outcomes[0].status);
  if (outcomeFilter === "flaky") return row.outcomes.some(isFlaky);
  return row.outcomes.some(({ status, mark }) => status === outcomeFilter || mark === outcomeFilter);
}

/** Return a predicate of (row, agentIndex, attempt) for the filters that apply to single trials. */
function createTrialFilter({ q: query, cause }) {
  const search = createSearch(query);
  return (row, agentIndex, attempt) => {
    const trialId = formatTrialId(agentIndex, row.index, attempt);
    return (
      (!cause || getCauseByTrialId().get(trialId)?.id === cause) &&
      search.matchesTrial(row, row.outcomes[agentIndex], trialId)
    );
  };
}

/** Return the {agentIndex, attempt} of a trial in `row` that passes `trialFilter`, preferably a failure. */
function findMatchingTrial(row, trialFilter) {
  let firstMatch;
  for (const [agentIndex, outcome] of row.outcomes.entries()) {
    // A task that did not run can still match by its own text.
    for (const [attempt, status] of outcome.trials.length ? outcome.trials : [[]]) {
      if (!trialFilter(row, agentIndex, attempt)) continue;
      if (isFailure(status)) return { agentIndex, attempt };
      firstMatch ??= { agentIndex, attempt };
    }
  }
  return firstMatch;
}

const hasTrialFilter = ({ q: query, cause }) => Boolean(query || cause);

function filterTaskRows(filters) {
  const { outcome, suite, tag, difficulty } = filters;
  const trialFilter = hasTrialFilter(filters) && createTrialFilter(filters);
  return getTaskRows().filter(
    (row) =>
      (!outcome || hasOutcome(row, outcome)) &&
      (!suite || row.suite === suite) &&
      (!tag || row.tags.includes(tag)) &&
      (!difficulty || row.difficulty === difficulty) &&
      (!trialFilter || findMatchingTrial(row, trialFilter)),
  );
}

/**
 * Locate `current` ({row, agentIndex, attempt}; optional) among the failed trials, in table order.
 * `position` is one-based, or null if `current` is not a failure. Previous and next wrap around.
 */
function findAdjacentFailures(current) {
  const filteredRows = filterTaskRows(activeFilters);
  const isFiltered = !current || filteredRows.includes(current.row);
  const rows = isFiltered ? filteredRows : getTaskRows();
  const trialFilter = createTrialFilter(isFiltered ? activeFilters : {});
  const earlierFailures = [];
  const laterFailures = [];
  let destination = current ? earlierFailures : laterFailures;
  let isCurrentFailure = false;
  for (const row of rows) {
    pageData.agents.forEach((agent, agentIndex) => {
      const isCurrentOutcome = row === current?.row && agentIndex === current.agentIndex;
      for (const [attempt, status] of row.outcomes[agentIndex].trials) {
        if (isCurrentOutcome && attempt === current.attempt) {
          destination = laterFailures;
          isCurrentFailure = isFailure(status);
        } else if (isFailure(status) && trialFilter(row, agentIndex, attempt)) {
          destination.push([row, agent, attempt]);
        }
      }
      if (isCurrentOutcome) destination = laterFailures;
    });
  }
  const previousFailure = earlierFailures.at(-1) ?? laterFailures.at(-1);
  const nextFailure = laterFailures[0] ?? earlierFailures[0];
  return {
    previousFragment: previousFailure && buildTrialFragment(...previousFailure),
    nextFragment: nextFailure && buildTrialFragment(...nextFailure),
    position: isCurrentFailure ? earlierFailures.length + 1 : null,
    failureCount: earlierFailures.length + laterFailures.length + (isCurrentFailure ? 1 : 0),
  };
}
