// In the HTML report, each counterexample becomes a stepper when its section is first opened.

function mountStepper(figure) {
  const image = figure.querySelector("img");
  const bytes = Uint8Array.from(atob(image.src.split(",")[1]), (character) =>
    character.charCodeAt(0),
  );
  const stepper = new Stepper();
  figure.replaceWith(createElement(".rl.rl-frame", {}, stepper.node));
  stepper.showRun({ ...JSON.parse(figure.dataset.steps), svg: new TextDecoder().decode(bytes) });
}

function mountVisibleSteppers() {
  for (const figure of document.querySelectorAll("details[open] > [data-steps]")) {
    if (!figure.closest("details:not([open])")) mountStepper(figure);
  }
}

// The toggle event does not bubble, so it is handled in the capture phase.
document.addEventListener("toggle", mountVisibleSteppers, true);
mountVisibleSteppers();
