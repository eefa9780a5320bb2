// Previews of extracted documents, audio and video. `proctor.documents.markup` decides which elements and
// attributes a document's tree can have.

const MEDIA_TAG_BY_EXTENSION = new Map([
  ...["mp3", "wav", "ogg", "oga", "opus", "flac", "m4a", "aac"].map((extension) => [extension, "audio"]),
  ...["mp4", "m4v", "mov", "webm", "mkv"].map((extension) => [extension, "video"]),
]);
const DOCUMENT_BLOCKS_PER_PAGE = 500;

function renderDocumentNode(node) {
  if (typeof node === "string") return node;
  const [tag, attributes, children] = node;
  if (tag === "img" && !attributes.src) {
    return buildNode("span.muted", attributes.alt ? `[image: ${attributes.alt}]` : "[image]");
  }
  return buildNode(tag, attributes, children.map(renderDocumentNode));
}

/** Render the extracted text of `file`, which is what file checks and the judge read. */
function renderExtractedText({ document: { text, error } }) {
  if (error) return renderNote(`This file has no preview: ${error}.`);
  return text ? renderNumberedLines(text) : renderNote("This file has no text.");
}

function renderDocument(file) {
  const blocks = file.document.preview?.filter((node) => typeof node !== "string" || node.trim());
  if (!blocks?.length) return renderExtractedText(file);
  const container = buildNode(".document");
  const renderBlock = (node) => buildNode("div", renderDocumentNode(node));
  return [container, paginateItems(container, blocks, renderBlock, DOCUMENT_BLOCKS_PER_PAGE)];
}

function renderMediaPlayer(file, bytes, tag) {
  // The browser detects the container format, so the blob needs no media type.
  const src = isFullyEmbedded(file) ? createBlobUrl(bytes, "") : file.url;
  const handleError = ({ target }) => target.replaceWith(renderNote(`This browser cannot play this ${tag}.`));
  return buildNode(`${tag}.player`, { src, controls: true, preload: "metadata", onerror: handleError });
}
