import { json } from "node:stream/consumers";
import { ToolLoopAgent, tool } from "ai";
import { z } from "zod";
import { model } from "./model.mjs"; // the SDK's mock model, following a script

const { provider, fixed, messages, turns } = await json(process.stdin);

const refund = tool({
  description: "Refund an order.",
  inputSchema: z.object({ order: z.string() }),
  async execute({ order }, { toolCallId }) {
    const response = await fetch(`${provider}/refunds`, {
      method: "POST",
      headers: { "Idempotency-Key": fixed ? `refund:${order}` : toolCallId },
      body: JSON.stringify({ order }),
      signal: AbortSignal.timeout(20_000),
    });
    if (!response.ok) throw new Error(`The provider answered ${response.status}.`);
    return (await response.json()).receipt;
  },
});
const agent = new ToolLoopAgent({ model, tools: { refund } });

const answers = [];
for (const content of turns) {
  messages.push({ role: "user", content });
  const result = await agent.generate(fixed ? { messages } : { prompt: content });
  messages.push(...result.response.messages);
  answers.push(result.text);
}
console.log(JSON.stringify({ answers, messages }));
