// Marks an output as stale while a cell that it was computed from has a different source.
// The mark is written to the output's HTML, so that it is saved with the notebook.

const SOURCES_METADATA_KEY = "retrylab.sources";
const STALE_PREFIX =
  '<div class="retrylab-stale" role="status" ' +
  'style="border:1px solid #b45309;border-radius:6px;padding:6px 10px;margin:6px 0">' +
  "<b>Out of date:</b> this result is for an earlier version of your code. " +
  "Run the cell that you changed, and then check again.</div>" +
  '<div style="filter:grayscale(1);opacity:0.6">';
const STALE_SUFFIX = "</div>";

/** Return whether `sourceById`, a Map, still has each cell of `expectedSourceById`, an object. */
function hasSources(sourceById, expectedSourceById) {
  return Object.entries(expectedSourceById).every(([id, source]) => {
    if (sourceById.has(id)) return sourceById.get(id) === source.trim();
    // A pasted cell may have a new ID.
    return [...sourceById.values()].includes(source.trim());
  });
}

/** Add the stale mark to the output at `index` of `outputs`, or remove it, to match `isStale`. */
function setStaleMark(outputs, index, isStale) {
  const html = String(outputs.get(index).data["text/html"]);
  if (html.startsWith(STALE_PREFIX) === isStale) return;
  const output = outputs.get(index).toJSON();
  output.data["text/html"] = isStale
    ? STALE_PREFIX + html + STALE_SUFFIX
    : html.slice(STALE_PREFIX.length, -STALE_SUFFIX.length);
  outputs.set(index, output);
}

function updateStaleMarks(notebook) {
  const cells = [...notebook.cells].filter((cell) => cell.type === "code");
  const sourceById = new Map(cells.map((cell) => [cell.id, cell.sharedModel.getSource().trim()]));
  for (const { outputs } of cells) {
    for (let index = 0; index < outputs.length; index++) {
      const expectedSourceById = outputs.get(index).metadata[SOURCES_METADATA_KEY];
      if (!expectedSourceById) continue;
      setStaleMark(outputs, index, !hasSources(sourceById, expectedSourceById));
    }
  }
}

/** Watch the notebook that owns `model`. The listener outlives the kernel, as the outputs do. */
function watchNotebook({ model }) {
  const notebook = model.widget_manager.context?.model;
  const watchedNotebooks = (globalThis[Symbol.for("retrylab.notebooks")] ??= new WeakSet());
  if (!notebook?.cells || watchedNotebooks.has(notebook)) return;
  watchedNotebooks.add(notebook);
  // Deferred, because an output must not be replaced while JupyterLab is still adding it.
  notebook.contentChanged.connect(() => queueMicrotask(() => updateStaleMarks(notebook)));
  updateStaleMarks(notebook);
}

export default { initialize: watchNotebook };
