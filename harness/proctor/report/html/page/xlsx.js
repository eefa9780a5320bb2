// Renders the sheets of a workbook. A cell is [row, column, value, formula, isNumeric].

const MAX_COLUMNS = 200;

/** Convert a one-based column number to its name: 1 is "A" and 27 is "AA". */
function formatColumnName(columnNumber) {
  if (columnNumber <= 0) return "";
  const lastLetter = String.fromCharCode(65 + ((columnNumber - 1) % 26));
  return formatColumnName(Math.floor((columnNumber - 1) / 26)) + lastLetter;
}

/** Serialize `sheets` with one line per cell, as input for a diff. */
function formatWorkbookLines(sheets) {
  function formatCell(sheetName, [row, column, value, formula]) {
    const content = [value, formula].filter(Boolean).join("  ");
    return `${sheetName}!${formatColumnName(column)}${row}: ${content}`;
  }
  return sheets.flatMap(({ name, cells }) => [
    `Sheet ${name}`,
    ...cells.map((cell) => formatCell(name, cell)),
  ]);
}

function renderWorkbook(sheets, { showFormulas }) {
  const [tabBar, panel] = renderTabs(
    sheets.map(({ name, cells }) => [name, () => renderSheet(cells, showFormulas)]),
  );
  return [panel, buildNode(".sheets", tabBar)];
}

function renderColumnLimitNote(columnCount) {
  if (columnCount <= MAX_COLUMNS) return null;
  return renderNote(`Showing the first ${MAX_COLUMNS} of ${formatNumber(columnCount)} columns.`);
}

function renderSheet(cells, showFormulas) {
  if (!cells.length) return renderNote("This sheet is empty.");
  const cellsByRow = new Map();
  for (const [row, column, value, formula, isNumeric] of cells) {
    if (!cellsByRow.has(row)) cellsByRow.set(row, new Map());
    cellsByRow.get(row).set(column, { value, formula, isNumeric });
  }
  const columnCount = cells.reduce((maximum, [, column]) => Math.max(maximum, column), 0);
  const columns = Array.from({ length: Math.min(columnCount, MAX_COLUMNS) }, (_, index) => index + 1);
  function renderCell({ value, formula, isNumeric } = {}) {
    if (formula && (showFormulas || value === null)) return buildNode("td.formula", { title: value }, formula);
    return buildNode(isNumeric ? "td.numeric" : "td", { title: formula }, value);
  }
  function renderRow([row, cellByColumn]) {
    const cellNodes = columns.map((column) => renderCell(cellByColumn.get(column)));
    return buildNode("tr", buildNode("th", row), cellNodes);
  }
  const hasUncachedFormula = cells.some(([, , value]) => value === null);
  return [
    !showFormulas && hasUncachedFormula && renderNote("A cell with no cached value shows its formula."),
    renderColumnLimitNote(columnCount),
    renderTable("grid", [buildNode("th"), ...columns.map(formatColumnName)], [...cellsByRow], renderRow),
  ];
}
