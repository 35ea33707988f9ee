// The diff between the displayed run and the same run without its last fault.

function renderComparison({ fault, verdict, lines, skippedCount, truncated }) {
  const renderLine = ({ change, first, clock, text }) =>
    createElement(
      ".rl-diff",
      { "data-change": change, "data-first": first },
      createElement("span", {}, { insert: "+", delete: "−" }[change] ?? ""),
      createElement("span", {}, clock),
      createElement("span", {}, text, first && createElement("b", {}, " ◂ first difference")),
    );
  return [
    renderSection(`Without ${fault}`, "", renderBanner(verdict)),
    renderSection(
      "− only without it, + only with it",
      skippedCount ? `after ${formatCount(skippedCount, "equal step")}` : "",
      lines.map(renderLine),
      truncated && renderPlaceholder("Later steps are not compared."),
    ),
  ];
}
