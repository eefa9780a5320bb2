// Previews of artifacts and logs. HTML is rendered as source and SVG as an image, so neither runs a script.

const IMAGE_SUBTYPES = new Map([
  ["png", "png"],
  ["jpg", "jpeg"],
  ["jpeg", "jpeg"],
  ["gif", "gif"],
  ["webp", "webp"],
  ["bmp", "bmp"],
  ["svg", "svg+xml"],
]);
// On a file: URL, a browser opens a download link instead of saving it. These types never load as pages.
const SAFE_LINK_PATTERN = /\.(png|jpe?g|gif|webp|bmp|pdf|xlsx|docx|pptx|zip|tar|txt|csv|json|mp[34]|wav|webm)$/i;
const MAX_LINE_CHARS = 5000;

const splitLines = (text) => (text ? text.replace(/\r?\n$/, "").split(/\r?\n/) : []);
const isFullyEmbedded = (file) => file.data != null && !file.truncated;
const isText = (bytes) => !bytes.subarray(0, 8000).includes(0);
const isViewedByBrowser = (extension) =>
  IMAGE_SUBTYPES.has(extension) || MEDIA_TAG_BY_EXTENSION.has(extension) || extension === "pdf";

const activeBlobUrls = [];
addEventListener("hashchange", () => activeBlobUrls.splice(0).forEach(URL.revokeObjectURL));

/** Return an object URL for `bytes` that is revoked on the next navigation. */
function createBlobUrl(bytes, mediaType) {
  const url = URL.createObjectURL(new Blob([bytes], { type: mediaType }));
  activeBlobUrls.push(url);
  return url;
}

function renderNumberedLines(text) {
  if (!text) return renderNote("The file is empty.");
  const renderLine = (line) =>
    line.length > MAX_LINE_CHARS ? renderCollapsible(".long", `${line.slice(0, 300)}…`, () => line) : line;
  const renderRow = (line, index) =>
    buildNode("tr", buildNode("th", index + 1), buildNode("td", renderLine(line)));
  return renderTable("lines", null, splitLines(text), renderRow, 1000);
}

/**
 * Indent the JSON in `text`, or return null if it is invalid.
 * Number literals are preserved in browsers that support JSON.rawJSON.
 */
function formatJson(text, { sortKeys = false } = {}) {
  function reviveValue(_key, value, context) {
    if (typeof value === "number" && context) return JSON.rawJSON(context.source);
    if (!sortKeys || !value || typeof value !== "object" || Array.isArray(value)) return value;
    return Object.fromEntries(Object.entries(value).sort(([left], [right]) => (left < right ? -1 : 1)));
  }
  try {
    return JSON.stringify(JSON.parse(text, reviveValue), null, 2);
  } catch {
    return null;
  }
}

function parseCsv(text, delimiter) {
  const fieldPattern = new RegExp(
    `(?:"([^"]*(?:""[^"]*)*)"|([^${delimiter}\\r\\n]*))(${delimiter}|\\r\\n?|\\n|$)`,
    "gy",
  );
  const rows = [[]];
  for (const [, quoted, unquoted, terminator] of text.replace(/[\r\n]+$/, "").matchAll(fieldPattern)) {
    rows.at(-1).push(quoted?.replaceAll('""', '"') ?? unquoted);
    if (!terminator) break;
    if (terminator !== delimiter) rows.push([]);
  }
  return rows;
}

function detectDelimiter(text, extension) {
  if (extension === "tsv") return "\t";
  const [firstLine] = text.split("\n", 1);
  return [",", ";", "\t"].find((delimiter) => firstLine.includes(delimiter)) ?? ",";
}

function renderCsvTable(text, extension) {
  const [headerRow, ...rows] = parseCsv(text, detectDelimiter(text, extension));
  const headers = [1, ...headerRow.slice(0, MAX_COLUMNS)].map((label) => buildNode("th", label));
  const renderCell = (value) => buildNode(/^-?[\d,.]+%?$/.test(value) ? "td.numeric" : "td", value);
  const renderRow = (row, index) =>
    buildNode("tr", buildNode("th", index + 2), row.slice(0, MAX_COLUMNS).map(renderCell));
  return [renderColumnLimitNote(headerRow.length), renderTable("grid", headers, rows, renderRow)];
}

function renderImage(file, extension) {
  const src = isFullyEmbedded(file)
    ? `data:image/${IMAGE_SUBTYPES.get(extension)};base64,${file.data}`
    : file.url;
  const handleError = ({ target }) =>
    target.parentNode.replaceWith(renderNote("Cannot load this file as an image."));
  return buildNode(".image-preview", buildNode("img", { src, alt: file.name, onerror: handleError }));
}

function renderPdf(file, bytes) {
  const url = isFullyEmbedded(file) ? createBlobUrl(bytes, "application/pdf") : file.url;
  return buildNode("iframe.pdf", { src: `${url}#navpanes=0`, title: file.name });
}

/** Return the available previews of `file`, as [label, renderContent] pairs. The first is the default. */
function buildPreviewTabs(file, extension) {
  const bytes = decodeBase64(file.data ?? "");
  const tabs = [];
  const textTab = ["Text", () => renderExtractedText(file)];
  if (IMAGE_SUBTYPES.has(extension)) {
    tabs.push(["Image", () => renderImage(file, extension)]);
    if (extension !== "svg" || file.data == null) return tabs;
  } else if (extension === "pdf") {
    tabs.push(["PDF", () => renderPdf(file, bytes)]);
    return file.document ? [...tabs, textTab] : tabs;
  } else if (MEDIA_TAG_BY_EXTENSION.has(extension)) {
    return [["Player", () => renderMediaPlayer(file, bytes, MEDIA_TAG_BY_EXTENSION.get(extension))]];
  } else if (file.document?.sheets) {
    return [
      ["Values", () => renderWorkbook(file.document.sheets, { showFormulas: false })],
      ["Formulas", () => renderWorkbook(file.document.sheets, { showFormulas: true })],
      textTab,
    ];
  } else if (file.document) {
    tabs.push(["Preview", () => renderDocument(file)]);
    if (!isText(bytes)) return file.document.text ? [...tabs, textTab] : tabs;
  }
  if (file.data == null) {
    const remedy = isServed ? "Download it" : "Open it from the run directory";
    return [
      ["File", () => renderNote(`This file is not embedded: the report reached its size limit. ${remedy}.`)],
    ];
  }
  if (!isText(bytes)) return [["File", () => renderNote("This binary file has no preview.")]];
  const text = decodeUtf8(bytes);
  if (file.truncated) {
    tabs.push(["Text", () => [renderNote("The middle of this file is omitted."), renderNumberedLines(text)]]);
    return tabs;
  }
  const formattedJson = extension === "json" ? formatJson(text) : null;
  if (formattedJson) tabs.push(["JSON", () => renderNumberedLines(formattedJson)]);
  if (["csv", "tsv"].includes(extension) && text) tabs.push(["Table", () => renderCsvTable(text, extension)]);
  tabs.push([tabs.length ? "Source" : "Text", () => renderNumberedLines(text)]);
  return tabs;
}

function renderDefaultPreview(file, extension) {
  const [[, renderContent]] = buildPreviewTabs(file, extension);
  return renderContent();
}

function renderSideBySide(expectedFile, actualFile, extension) {
  const renderColumn = (title, file) =>
    buildNode(
      "div",
      buildNode("h3", `${title} · ${formatSize(file.size)}`),
      renderDefaultPreview(file, extension),
    );
  return buildNode(
    ".side-by-side",
    renderColumn("Expected", expectedFile),
    renderColumn("From the agent", actualFile),
  );
}

/** Render a diff of two files, or both side by side if they have no text. */
function renderFileComparison(expectedFile, actualFile, extension) {
  const files = [expectedFile, actualFile];
  if (files.every((file) => file.document?.sheets)) {
    const lines = files.map((file) => formatWorkbookLines(file.document.sheets));
    return renderDiff(...lines, "content other than values and formulas");
  }
  // The source of a Markdown file has all of its differences, and is readable.
  if (!["md", "markdown"].includes(extension) && files.every((file) => file.document?.text)) {
    const lines = files.map((file) => splitLines(file.document.text));
    return renderDiff(...lines, "formatting, images or metadata");
  }
  if (isViewedByBrowser(extension)) return renderSideBySide(expectedFile, actualFile, extension);
  if (!files.every(isFullyEmbedded)) return renderNote("These files exceed the size limit for a diff.");
  const contents = files.map((file) => decodeBase64(file.data));
  if (!contents.every(isText)) return renderSideBySide(expectedFile, actualFile, extension);
  const texts = contents.map(decodeUtf8);
  if (extension === "json") {
    const normalizedTexts = texts.map((text) => formatJson(text, { sortKeys: true }));
    if (!normalizedTexts.includes(null)) {
      return renderDiff(...normalizedTexts.map(splitLines), "whitespace, escapes or key order");
    }
  }
  return renderDiff(...texts.map(splitLines), "line endings or encoding");
}

/** Render a link that downloads `file`. Return null if the browser might load the file as a page instead. */
function renderDownloadLink(file) {
  let href = file.url;
  if (isFullyEmbedded(file)) href = createBlobUrl(decodeBase64(file.data), "application/octet-stream");
  else if (!isServed && !SAFE_LINK_PATTERN.test(file.path)) return null;
  return buildNode("a.button", { download: file.name.split("/").at(-1), href }, "Download");
}

function renderFileBadge({ missing, expected, same }) {
  if (missing) return buildNode("span.badge.failed", "Missing");
  if (!expected) return null;
  return same
    ? buildNode("span.badge.passed", "Same as expected")
    : buildNode("span.badge.error", "Differs from expected");
}

function renderFileBody(file, extension) {
  const { expected, missing, same } = file;
  const tabs = missing ? [] : buildPreviewTabs(file, extension);
  if (expected && !same) {
    if (!missing) tabs.unshift(["Diff", () => renderFileComparison(expected, file, extension)]);
    if (!missing && file.document?.text && expected.document?.text) {
      tabs.push(["Side by side", () => renderSideBySide(expected, file, extension)]);
    }
    tabs.push(["Expected", () => renderDefaultPreview(expected, extension)]);
  }
  if (!tabs.length) return renderNote("This file is not in the run directory.");
  const [tabBar, panel] = renderTabs(tabs);
  if (missing) return [tabBar, panel];
  return [
    tabs.length > 1 && tabBar,
    renderDownloadLink(file) ??
      renderNote("The complete file is in the run directory, at ", buildNode("code", file.path)),
    panel,
  ];
}

/** Render `file` as a collapsible entry with its previews. */
function renderFile(file, isOpen) {
  const extension = file.name.split(".").at(-1).toLowerCase();
  const summary = [
    buildNode("span.name", file.name),
    renderFileBadge(file),
    !file.missing && buildNode("span.muted", formatSize(file.size)),
  ];
  // The browser's PDF viewer can run a document's scripts, outside this page, so a PDF needs a click.
  const node = renderCollapsible(
    ".file",
    summary,
    () => renderFileBody(file, extension),
    isOpen && extension !== "pdf",
  );
  node.dataset.name = file.name;
  return node;
}
