// A line diff between an expected file and the agent's file.

const MAX_EDIT_DISTANCE = 2000;
const CONTEXT_LINE_COUNT = 3;
const DIFF_ROW_CLASSES = { "-": "removed", "+": "added", " ": "" };

/**
 * Return a shortest edit script from `oldLines` to `newLines`, as [sign, line] pairs, by Myers' algorithm.
 * Above MAX_EDIT_DISTANCE, every line counts as changed.
 */
function computeEditScript(oldLines, newLines) {
  // rounds[distance][diagonal + distance] is the furthest index in `oldLines` that `distance` edits reach on
  // a diagonal, where diagonal = index in `oldLines` - index in `newLines`.
  const rounds = [];
  const getFurthestIndex = (distance, diagonal) => rounds[distance]?.[diagonal + distance] ?? -1;
  const isInsertion = (distance, diagonal) =>
    getFurthestIndex(distance - 1, diagonal - 1) < getFurthestIndex(distance - 1, diagonal + 1);
  for (let distance = 0; distance <= MAX_EDIT_DISTANCE; distance++) {
    rounds.push(new Int32Array(2 * distance + 1));
    for (let diagonal = -distance; diagonal <= distance; diagonal += 2) {
      let oldIndex = isInsertion(distance, diagonal)
        ? getFurthestIndex(distance - 1, diagonal + 1)
        : getFurthestIndex(distance - 1, diagonal - 1) + 1;
      while (oldIndex < oldLines.length && oldLines[oldIndex] === newLines[oldIndex - diagonal]) oldIndex++;
      rounds[distance][diagonal + distance] = oldIndex;
      if (oldIndex >= oldLines.length && oldIndex - diagonal >= newLines.length) {
        return backtrackEdits(distance, diagonal, oldIndex);
      }
    }
  }
  return [...oldLines.map((line) => ["-", line]), ...newLines.map((line) => ["+", line])];

  function backtrackEdits(distance, diagonal, oldIndex) {
    const edits = [];
    for (; distance > 0; distance--) {
      const isInserted = isInsertion(distance, diagonal);
      diagonal += isInserted ? 1 : -1;
      const matchStart = getFurthestIndex(distance - 1, diagonal) + (isInserted ? 0 : 1);
      while (oldIndex > matchStart) edits.push([" ", oldLines[--oldIndex]]);
      edits.push(isInserted ? ["+", newLines[oldIndex - diagonal]] : ["-", oldLines[--oldIndex]]);
    }
    while (oldIndex > 0) edits.push([" ", oldLines[--oldIndex]]);
    return edits.reverse();
  }
}

/** Number the lines of `edits`, and collapse unchanged lines outside the context into gap rows. */
function buildDiffRows(edits) {
  const rows = [];
  let oldLineNumber = 0;
  let newLineNumber = 0;
  edits.forEach(([sign, line], index) => {
    const lineNumbers = [sign === "+" ? null : ++oldLineNumber, sign === "-" ? null : ++newLineNumber];
    const context = edits.slice(Math.max(0, index - CONTEXT_LINE_COUNT), index + CONTEXT_LINE_COUNT + 1);
    if (context.some(([contextSign]) => contextSign !== " ")) {
      rows.push({ className: DIFF_ROW_CLASSES[sign], lineNumbers, sign, line });
    } else if (rows.at(-1)?.className !== "gap") {
      rows.push({ className: "gap", lineNumbers: [null, null], line: "⋯" });
    }
  });
  return rows;
}

/** Render a diff. `ignoredDifferences` describes how the files can differ when all lines are equal. */
function renderDiff(expectedLines, actualLines, ignoredDifferences) {
  const edits = computeEditScript(expectedLines, actualLines);
  const removedCount = edits.filter(([sign]) => sign === "-").length;
  const addedCount = edits.filter(([sign]) => sign === "+").length;
  if (!removedCount && !addedCount) return renderNote(`The files differ only in ${ignoredDifferences}.`);
  function renderRow({ className, lineNumbers, sign, line }) {
    const numberCells = lineNumbers.map((lineNumber) => buildNode("th", lineNumber));
    return buildNode(`tr.${className}`, numberCells, buildNode("th", sign), buildNode("td", line));
  }
  return [
    renderNote(
      buildNode("span.removed", `− ${formatCount(removedCount, "line")} expected`),
      " ",
      buildNode("span.added", `+ ${formatCount(addedCount, "line")} from the agent`),
    ),
    renderTable("lines", null, buildDiffRows(edits), renderRow, 500),
  ];
}
