/** Streams one answer into a conversation, with its timing. */

import { chunksOf } from "./api.js";
import { tokensOf } from "./tokens.js";

const ENDINGS = { stop: "finished", length: "reached the token limit" };

/** The rate is that of decoding, so it leaves out the first token and the wait for it. */
function describe({ sent, first, last, tokens, usage, ending }) {
  const count = usage?.completion_tokens ?? tokens;
  return [
    first && `${Math.round(first - sent)} ms to first token`,
    count > 1 && last > first && `${(1000 * (count - 1) / (last - first)).toFixed(1)} tokens/s`,
    `${count} ${count === 1 ? "token" : "tokens"}`,
    usage && `prompt ${usage.prompt_tokens} (${usage.prompt_tokens_details.cached_tokens} cached)`,
    ending,
  ].filter(Boolean).join(" · ");
}

/** Returns what went wrong, if anything did. */
export async function streamAnswer(conversation, turn, body, signal) {
  const figures = { sent: performance.now(), tokens: 0 };
  try {
    for await (const chunk of chunksOf(conversation.isChat ? "v1/chat/completions" : "v1/completions", body, signal)) {
      const steps = chunk.choices.map(choice => ({
        tokens: tokensOf(choice),
        thought: choice.delta?.reasoning_content,
        text: choice.delta?.content ?? choice.text,
        isLast: Boolean(choice.finish_reason),
      }));
      if (steps.length) {
        figures.last = performance.now();
        figures.first ??= figures.last;
        figures.tokens += steps[0].tokens.length;
        figures.ending = ENDINGS[chunk.choices[0].finish_reason];
      }
      figures.usage = chunk.usage;
      conversation.extend(turn, steps, describe(figures));
    }
  } catch (error) {
    const problem = error instanceof TypeError ? `no connection (${error.message})` : error.message;
    conversation.extend(turn, [], describe({ ...figures, ending: signal.aborted ? "stopped" : `failed: ${problem}` }));
    if (!signal.aborted) return problem;
  }
}
