// Removes the widget reference from a panel's cell output, in a front end that lets a script edit
// the notebook. The saved output is then only the snapshot, and never shows "model not found".

const WIDGET_VIEW_MIME_TYPE = "application/vnd.jupyter.widget-view+json";
const UNBOUND_SLOT_CLASSES = "retrylab-slot retrylab-for-none";

/** Wait until the front end owns its views of the widget `modelId`, so that it disposes of them. */
async function waitForViews(manager, modelId) {
  // A notebook that another front end saved refers to models that no longer exist.
  const model = await manager.get_model(modelId).catch(() => null);
  await new Promise((resolve) => setTimeout(resolve));
  await Promise.allSettled(Object.values(model?.views ?? {}));
}

/** If `output`, an item of `outputs`, is a panel, replace it with a slot bound to that panel. */
async function replaceWidgetOutput(manager, outputs, output) {
  const replacement = output.toJSON();
  const { [WIDGET_VIEW_MIME_TYPE]: reference, ...data } = replacement.data ?? {};
  const html = [data["text/html"]].flat().join("");
  if (!reference || !html.includes(UNBOUND_SLOT_CLASSES)) return;
  const boundSlotClasses = `retrylab-slot retrylab-for-${reference.model_id}`;
  replacement.data = { ...data, "text/html": html.replace(UNBOUND_SLOT_CLASSES, boundSlotClasses) };
  await waitForViews(manager, reference.model_id);
  // The cell may have been cleared or deleted meanwhile.
  for (let index = 0; index < outputs.length; index++) {
    if (outputs.get(index) === output) outputs.set(index, replacement);
  }
}

/** Replace each panel output in the notebook of `manager`, if `manager` exposes a notebook. */
function watchWidgetOutputs(manager) {
  const notebook = manager.context?.model;
  const watchedNotebooks = (globalThis[Symbol.for("retrylab.widgetOutputs")] ??= new WeakSet());
  if (!notebook?.cells || watchedNotebooks.has(notebook)) return;
  watchedNotebooks.add(notebook);
  // Each key press changes the notebook's content, and reading an output copies it.
  const inspectedOutputs = new WeakSet();
  function inspectNewOutputs() {
    for (const { outputs } of notebook.cells) {
      for (let index = 0; index < (outputs?.length ?? 0); index++) {
        const output = outputs.get(index);
        if (!inspectedOutputs.has(output)) replaceWidgetOutput(manager, outputs, output);
        inspectedOutputs.add(output);
      }
    }
  }
  notebook.contentChanged.connect(inspectNewOutputs);
  inspectNewOutputs();
}
