/**
 * One tab's turns, as data and on the screen. A turn is {prompt, images, steps, note}, and a step is what one chunk
 * brought: {tokens, thought, text, isLast}. Playing the steps again restores an answer with its probabilities.
 */

import { contentOf, thumbnail } from "./attachments.js";
import { $, element } from "./dom.js";
import { Shader, inspect, stepThroughTokens } from "./tokens.js";

const joined = (turn, part) => turn.steps.map(step => step[part] ?? "").join("");

export class Conversation {
  turns = [];
  #views = new WeakMap();

  constructor(name) {
    this.name = name;
    this.isChat = name === "chat";
    this.log = $(name);
    // Turning the phone, its keyboard or a longer draft moves the end out of view, though the reader did not scroll.
    let wasAtEnd = true;
    this.log.onscroll = () => { wasAtEnd = this.#isAtEnd; };
    new ResizeObserver(() => wasAtEnd && this.scrollToEnd()).observe(this.log);
  }

  get #isAtEnd() {
    return this.log.scrollHeight - this.log.scrollTop - this.log.clientHeight < 40;
  }

  add({ prompt, images = [], steps = [], note }) {
    const turn = { prompt, images, steps: [] }, title = this.isChat ? "Assistant" : "Completion";
    const thought = element("div", "thought"), figures = element("div", "note figures");
    const text = element("div", "text", this.isChat ? "" : element("b", "", prompt));
    const answer = element("article", "answer", element("h3", "", title), thought, text, figures);
    Object.assign(answer, { tabIndex: 0, onkeydown: stepThroughTokens, onblur: () => inspect(null) });
    const pictures = element("div", "row", ...images.map(thumbnail));
    const question = element("article", "user", element("h3", "", "You"), pictures, element("div", "text", prompt));
    const articles = this.isChat ? [question, answer] : [answer];
    this.#views.set(turn, { articles, thought, text, figures, shader: new Shader() });
    this.turns.push(turn);
    this.log.append(...articles);
    this.extend(turn, steps, note);
    this.scrollToEnd();
    return turn;
  }

  /** Keeps the end of the log in view, unless the reader has scrolled away from it. */
  extend(turn, steps, note) {
    const { thought, text, figures, shader } = this.#views.get(turn);
    const wasAtEnd = this.#isAtEnd;
    for (const step of steps) {
      turn.steps.push(step);
      shader.push(step.tokens, step.isLast);
      shader.write(thought, step.thought);
      shader.write(text, step.text);
    }
    figures.textContent = turn.note = note;
    if (wasAtEnd) this.scrollToEnd();
  }

  remove(...turns) {
    this.turns = this.turns.filter(turn => !turns.includes(turn));
    for (const turn of turns) for (const article of this.#views.get(turn).articles) article.remove();
  }

  scrollToEnd() {
    this.log.scrollTop = this.log.scrollHeight;
  }

  get messages() {
    return this.turns.flatMap(turn => [
      { role: "user", content: contentOf(turn) },
      { role: "assistant", content: joined(turn, "text"), reasoning_content: joined(turn, "thought") || undefined },
    ]);
  }

  /** The turns in far less room, for when the browser cannot store their probabilities. */
  get turnsWithoutTokens() {
    return this.turns.map(turn => {
      const whole = { tokens: [], thought: joined(turn, "thought"), text: joined(turn, "text") };
      return { ...turn, steps: turn.steps.length ? [whole] : [] };
    });
  }
}
