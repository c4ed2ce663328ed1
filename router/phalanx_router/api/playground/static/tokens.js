/** An answer's tokens: matching them to its text, shading them by probability, and showing their alternatives. */

import { $, element } from "./dom.js";

// Characters that take no room, so that their token could not be pointed at. Joiners and combining marks are left
// out, since a mark beside one would break up the character that it is part of.
const UNSEEN = /([\0-\x08\n-\x1f\x7f-\x9f\xad\u200b\u200e\u200f\u2028\u2029\u2060\ufeff])/;

let current = null;

function marked(text) {
  const parts = text.split(UNSEEN);
  return parts.map((part, i) => i % 2 ? element("span", part === "\n" ? "line-break" : "unseen", part) : part).filter(Boolean);
}

function spelled(label) {
  if (label.startsWith("bytes:\\x")) return label;
  return JSON.stringify(label).replace(/[\p{C}\p{Zl}\p{Zp}]/gu, unseen => `\\u{${unseen.codePointAt(0).toString(16)}}`);
}

/** A choice's tokens as {label, logprob, top: [[label, logprob]]}, from either route's shape. */
export function tokensOf({ logprobs }) {
  if (logprobs?.content) {
    return logprobs.content.map(({ token, logprob, top_logprobs }) => (
      { label: token, logprob, top: top_logprobs.map(other => [other.token, other.logprob]) }));
  }
  return (logprobs?.tokens ?? []).map((label, i) => (
    { label, logprob: logprobs.token_logprobs[i], top: Object.entries(logprobs.top_logprobs[i]) }));
}

function bytesOf(label) {
  if (!/^bytes:(\\x[0-9a-f]{2})+$/.test(label)) return new TextEncoder().encode(label);
  return Uint8Array.from(label.split("\\x").slice(1), hex => parseInt(hex, 16));
}

/**
 * Shows the server's text, and finds the tokens behind each piece of it. The two do not arrive in step: a character
 * can take several tokens, text is held back while it may be a stop string, and some tokens never become text.
 */
export class Shader {
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #partial = [];  // tokens that do not make a character yet
  #waiting = [];  // runs of tokens whose text has not all been shown

  push(tokens, isLast) {
    for (const token of tokens) {
      this.#partial.push(token);
      const rest = this.#decoder.decode(bytesOf(token.label), { stream: !isLast });
      if (rest) this.#waiting.push({ rest, tokens: this.#partial.splice(0) });
    }
  }

  write(parent, text) {
    while (text) {
      const fits = rest => rest && (text.startsWith(rest) || rest.startsWith(text));
      const index = this.#waiting.findIndex(run => fits(run.rest) || fits(run.rest.trimStart()));
      if (index < 0) return parent.append(text);
      this.#waiting.splice(0, index);
      const run = this.#waiting[0], rest = fits(run.rest) ? run.rest : run.rest.trimStart();
      if (run.span?.parentNode !== parent) {
        run.span = parent.appendChild(Object.assign(element("span", "token"), { tokens: run.tokens }));
        run.span.style.setProperty("--p", Math.exp(run.tokens.reduce((sum, token) => sum + token.logprob, 0)));
      }
      run.span.append(...marked(text.slice(0, rest.length)));
      [run.rest, text] = [rest.slice(text.length), text.slice(rest.length)];
      if (!run.rest) this.#waiting.shift();
    }
  }
}

function alternativesOf({ label, logprob, top }) {
  const rows = [[label, logprob], ...top.filter(([other]) => other !== label)].sort((a, b) => b[1] - a[1]);
  return element("dl", "", ...rows.flatMap(([other, value]) => [
    element("dt", other === label ? "chosen" : "", spelled(other)),
    element("dd", "", value < Math.log(0.001) ? "<0.1%" : `${(100 * Math.exp(value)).toFixed(1)}%`),
  ]));
}

export function inspect(span) {
  const tip = $("tip");
  current?.classList.remove("current");
  current = span;
  tip.hidden = !span;
  if (!span) return;
  span.classList.add("current");
  tip.replaceChildren(...span.tokens.map(alternativesOf));
  tip.style.left = 0;  // so that it is measured at its full width
  const { left, top, bottom } = span.getBoundingClientRect(), { offsetWidth: width, offsetHeight: height } = tip;
  tip.style.left = `${Math.max(4, Math.min(left, document.documentElement.clientWidth - width - 4))}px`;
  tip.style.top = `${Math.max(4, bottom + height + 10 < innerHeight ? bottom + 6 : top - height - 6)}px`;
}

export function stepThroughTokens(event) {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  const spans = [...event.currentTarget.querySelectorAll(".token")];
  if (!step || event.altKey || !spans.length) return;
  event.preventDefault();
  const span = spans.includes(current) ? spans[spans.indexOf(current) + step] ?? current : spans.at(Math.min(step, 0));
  span.scrollIntoView({ block: "nearest" });
  inspect(span);
}
