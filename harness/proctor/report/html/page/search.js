// Search over the tasks, and over the answers, calls and file names in the index of `search_index.py`.

const EXCERPT_CONTEXT_CHARS = 50;

/** `index` or `error` is set once `promise` resolves. `matchesByTerm` caches the latest query's scans. */
const getSearchState = cacheByPageData(() => ({ matchesByTerm: new Map() }));

/** Split `query` into lower-case words and "quoted phrases". */
const parseQuery = (query = "") =>
  [...query.toLowerCase().matchAll(/"([^"]+)"?|([^\s"]+)/g)].map(([, phrase, word]) => phrase ?? word);

/** Load the index once. The promise never rejects, because the tasks can be searched without the index. */
function loadSearchIndex() {
  const state = getSearchState();
  const readIndex = () =>
    isServed ? fetchJson("search-index") : decodePayload(findNode("#search-index").textContent);
  state.promise ??= readIndex()
    .then((index) => {
      state.lowerCaseTexts = index.entries.map(([, text]) => text.toLowerCase());
      state.index = index;
    })
    .catch((error) => (state.error = error));
  return state.promise;
}

const isSearchIndexPending = () => !getSearchState().index && !getSearchState().error;

/** Return, for each of `terms`, whether each entry of the index contains it. */
function scanEntries(terms) {
  const state = getSearchState();
  if (!state.index) return terms.map(() => []);
  const scanTerm = (term) =>
    state.matchesByTerm.get(term) ?? state.lowerCaseTexts.map((text) => text.includes(term));
  state.matchesByTerm = new Map(terms.map((term) => [term, scanTerm(term)]));
  return terms.map((term) => state.matchesByTerm.get(term));
}

/** Return the search for `query`. Each term must be in the task's own text, or all others in one trial. */
function createSearch(query) {
  const terms = parseQuery(query);
  const matchTables = terms.length ? scanEntries(terms) : [];
  const { index } = getSearchState();
  const listReferences = (trialId) => index?.trials[trialId] ?? [];

  function matchesTrial(row, outcome, trialId) {
    if (!terms.length) return true;
    row.searchText ??= [row.key, row.description, row.prompt, ...row.tags].join("\n").toLowerCase();
    // The outcome's reason stands in for a trial that is not in the index.
    const reason = index?.trials[trialId] ? "" : outcome.reason.toLowerCase();
    return terms.every(
      (term, termIndex) =>
        row.searchText.includes(term) ||
        reason.includes(term) ||
        listReferences(trialId).some(([entryIndex]) => matchTables[termIndex][entryIndex]),
    );
  }

  /** Render the entry of `trialId` that has the most terms, or return null if none has any. */
  function renderExcerpt(trialId) {
    const countTerms = ([entryIndex]) => matchTables.filter((table) => table[entryIndex]).length;
    const references = listReferences(trialId).filter(countTerms);
    if (!references.length) return null;
    const [entryIndex, callIndex] = references.sort((left, right) => countTerms(right) - countTerms(left))[0];
    const [label, text] = index.entries[entryIndex];
    const term = terms.find((_, termIndex) => matchTables[termIndex][entryIndex]);
    const start = getSearchState().lowerCaseTexts[entryIndex].indexOf(term);
    const end = start + term.length;
    return buildNode(
      ".excerpt",
      buildNode("b", callIndex == null ? label : `${label} ${callIndex + 1}`),
      start > EXCERPT_CONTEXT_CHARS && "…",
      text.slice(Math.max(0, start - EXCERPT_CONTEXT_CHARS), start),
      buildNode("mark", text.slice(start, end)),
      text.slice(end, end + EXCERPT_CONTEXT_CHARS),
      text.length > end + EXCERPT_CONTEXT_CHARS && "…",
    );
  }

  return { matchesTrial, renderExcerpt };
}

/** Render a note if the search does not cover every trial. */
function renderSearchNotice() {
  const { index, error } = getSearchState();
  if (error) return renderNote(`Only the tasks were searched. ${error.message}`);
  if (!index) return renderNote("Searching the trials…");
  const omittedLabel = formatCount(index.omitted_count, "trial");
  return index.omitted_count > 0 && renderNote(`The index omits ${omittedLabel}; proctor search covers all.`);
}
