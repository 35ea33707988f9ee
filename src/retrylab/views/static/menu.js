// The popup menu that lists and describes the faults available at one diagram row.

/** Move the focus among `buttons` for an arrow, Home or End key, wrapping at both ends. */
function moveFocus(buttons, event) {
  const currentIndex = buttons.indexOf(document.activeElement);
  const targetIndex = { ArrowDown: currentIndex + 1, ArrowUp: currentIndex - 1, Home: 0, End: -1 }[
    event.key
  ];
  if (targetIndex === undefined) return;
  event.preventDefault();
  buttons.at(targetIndex % buttons.length)?.focus({ preventScroll: true });
}

function createMenuItems(scene, row, sendRequest) {
  const createItem = (name, description, request, checked) =>
    createElement(
      "button.rl-item",
      {
        role: checked === undefined ? "menuitem" : "menuitemradio",
        "aria-checked": checked?.toString(),
        tabindex: -1,
        onclick: () => sendRequest(request),
      },
      createElement("b", {}, name),
      createElement("span", {}, description),
    );
  const createRemoveRequest = (fault) => ({ do: "remove", fault });
  if (!row.steps.some((step) => step.open)) {
    return [
      createElement(
        ".rl-menu-note",
        {},
        `The plan is limited to ${formatCount(scene.most, "fault")}. To add one at this step, first:`,
      ),
      scene.faults.map(({ text }) => createItem("remove", text, createRemoveRequest(text))),
    ];
  }
  return row.steps
    .filter((step) => step.open)
    .map((step) => [
      createElement(".rl-menu-title", {}, "at ", createElement("b", {}, step.name)),
      step.kinds.map((kind) =>
        kind === step.chosen
          ? createItem(
              kind,
              "In the plan now. Choose it to remove it.",
              createRemoveRequest(step.replaces),
              true,
            )
          : createItem(
              kind,
              step.meanings?.[kind] ?? scene.meanings[kind],
              { do: "add", kind: kind, step: step.name },
              false,
            ),
      ),
      step.replaces &&
        !step.chosen &&
        createElement(".rl-menu-note", {}, `The plan is full, so this replaces ${step.replaces}.`),
    ]);
}

/**
 * Open a popover menu next to `anchor`, and return a function that closes it. `x` is the pointer's
 * position, or null for the keyboard. `onClose(restoreFocus)` is called when the menu closes.
 */
function openMenu(parent, anchor, x, items, onClose) {
  const menu = createElement(
    ".rl-menu",
    { popover: "manual", role: "menu", "aria-label": "Faults", tabindex: -1 },
    items,
  );
  const buttons = [...menu.querySelectorAll("button")];
  const listeners = new AbortController();
  function close(restoreFocus = false) {
    if (listeners.signal.aborted) return;
    listeners.abort();
    onClose(restoreFocus);
    menu.remove();
  }
  menu.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" && event.key !== "Tab") return moveFocus(buttons, event);
    event.preventDefault();
    close(true);
  });
  const closeIfOutside = (event) =>
    menu.contains(event.target) || anchor.contains(event.target) || close();
  for (const kind of ["pointerdown", "wheel"]) {
    window.addEventListener(kind, closeIfOutside, {
      capture: true,
      passive: true,
      signal: listeners.signal,
    });
  }
  window.addEventListener("resize", () => close(), { signal: listeners.signal });
  parent.append(menu);
  menu.showPopover();

  const row = anchor.getBoundingClientRect();
  const { width, height } = menu.getBoundingClientRect();
  const fitsBelow = row.bottom + height + 8 < innerHeight;
  const left = Math.min((x ?? row.left + 120) - 40, row.right - width - 4, innerWidth - width - 8);
  menu.style.left = `${Math.max(row.left + 4, left)}px`;
  menu.style.top = `${Math.max(4, fitsBelow ? row.bottom + 2 : row.top - height - 2)}px`;
  (x === null ? (buttons[0] ?? menu) : menu).focus({ preventScroll: true });
  return close;
}
