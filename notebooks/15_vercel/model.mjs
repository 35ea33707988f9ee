// A scripted model. Like a real one it knows only its prompt, and gives each call a new id.
import { randomUUID } from "node:crypto";
import { MockLanguageModelV3 } from "ai/test";

const MOST_FAILURES = 3;

function decide(prompt) {
  const parts = (role) => prompt.filter((m) => m.role === role).flatMap((m) => m.content);
  const outputs = parts("tool").map((part) => part.output);
  const done = outputs.find((output) => output.type === "text");
  const order = parts("user").at(-1).text.match(/^Refund order (\w+)/)?.[1];
  if (done) return { type: "text", text: `Refunded, with receipt ${done.value}.` };
  if (!order) return { type: "text", text: "I know of no refund." };
  if (outputs.length >= MOST_FAILURES) return { type: "text", text: "Sorry, that failed." };
  const input = JSON.stringify({ order });
  return { type: "tool-call", toolCallId: randomUUID(), toolName: "refund", input };
}

export const model = new MockLanguageModelV3({
  async doGenerate({ prompt }) {
    const decision = decide(prompt);
    return {
      content: [decision],
      finishReason: { unified: decision.type === "text" ? "stop" : "tool-calls" },
      usage: { inputTokens: {}, outputTokens: {} },
      warnings: [],
    };
  },
});
