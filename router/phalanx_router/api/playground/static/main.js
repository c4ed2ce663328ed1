/** The playground's controls: sending, stopping and clearing, the two tabs, and keeping all of it over a reload. */

import { streamAnswer } from "./answer.js";
import { Attachments } from "./attachments.js";
import { Conversation } from "./conversation.js";
import { $ } from "./dom.js";
import { onNewKey } from "./key.js";
import { checkSettings, openSettings, requestBody, showDefaults } from "./settings.js";
import { ServerStatus } from "./status.js";
import { load, store } from "./storage.js";
import { inspect } from "./tokens.js";

const SAVE_DELAY_MS = 500;
const conversations = [new Conversation("chat"), new Conversation("completion")], [chat, completion] = conversations;
const fields = [$("prompt"), ...$("sampling").elements];  // not the key's
const server = new ServerStatus({ onInfo: showModel, onRecovery: () => showError(null) });
const attachments = new Attachments({ onChange: saveSoon, onError: showError });
let shown = chat, running = null, saveTimer = null, takesImages = false;

async function send() {
  if (running || !checkSettings()) return;
  const conversation = shown, message = { prompt: $("prompt").value, images: attachments.take() };
  const body = requestBody(conversation, message, server.info);
  const turn = conversation.add({ ...message, note: "Waiting for the first token…" });
  if (conversation.isChat) $("prompt").value = "";
  showError(null);
  setRunning({ conversation, controller: new AbortController() });
  const problem = await streamAnswer(conversation, turn, body, running.controller.signal);
  if (!turn.steps.length && conversation.turns.includes(turn)) {  // neither answered nor cleared
    conversation.remove(turn);
    handBack(conversation, message);
  }
  setRunning(null);
  showError(problem);
  // Even in a hidden tab: if the server has gone, that must be seen now, for its return to clear the error.
  server.refresh();
}

/** Puts a message that got no answer back in the box, ahead of whatever has been typed since. */
function handBack(conversation, { prompt, images = [] }) {
  const draft = $("prompt").value;
  if (conversation.isChat || !draft.includes(prompt)) $("prompt").value = [prompt, draft].filter(Boolean).join("\n");
  attachments.set([...images, ...attachments.images]);
}

function setRunning(request) {
  running = request;
  if (document.activeElement === $(running ? "send" : "stop")) $("prompt").focus();
  $("send").disabled = Boolean(running);
  $("stop").disabled = !running;
  saveSoon();
}

function clear() {
  if (running?.conversation === shown) running.controller.abort();
  shown.remove(...shown.turns);
  showError(null);
  save();
}

function showError(problem) {
  $("error").textContent = problem ? `Error: ${problem}` : "";
  $("error").hidden = !problem;
}

function show(conversation) {
  shown = conversation;
  for (const each of conversations) {
    each.log.hidden = each !== shown;
    $(`${each.name}-tab`).setAttribute("aria-pressed", each === shown);
  }
  shown.scrollToEnd();
  $("system-label").hidden = !shown.isChat;
  attachments.offer(takesImages && shown.isChat);
  showDefaults(server.info, shown.isChat);
}

function showModel(info) {
  showDefaults(info, shown.isChat);
  if (!info) return;
  takesImages = info.max_images > 0;
  attachments.offer(takesImages && shown.isChat);
  $("chat-tab").disabled = !info.has_chat_template;
  $("chat-tab").title = info.has_chat_template ? "" : "This model has no chat template";
  if (!info.has_chat_template && shown.isChat) show(completion);
}

/** Where there is no room for everything, the probabilities go, or the images, or both, so that the text stays. */
function save() {
  const state = (turnsOf, kept) => ({
    shown: shown.name,
    fields: Object.fromEntries(fields.map(field => [field.id || field.name, field.value])),
    images: attachments.images.map(kept),
    turns: Object.fromEntries(conversations.map(each => (
      [each.name, turnsOf(each).map(turn => ({ ...turn, images: turn.images.map(kept) }))]))),
    running: running?.conversation.name,
  });
  const fits = kept => [each => each.turns, each => each.turnsWithoutTokens].some(turnsOf => (
    store("page", state(turnsOf, kept))));
  $("unsaved").hidden = fits(image => image) || fits(() => null);
}

function saveSoon() {
  clearTimeout(saveTimer);
  saveTimer = setTimeout(save, SAVE_DELAY_MS);
}

function restore(saved) {
  for (const field of fields) field.value = saved.fields[field.id || field.name] ?? field.value;
  attachments.set(saved.images ?? []);
  for (const conversation of conversations) {
    const turns = saved.turns[conversation.name];
    if (saved.running === conversation.name && turns.length) turns.at(-1).note += " · interrupted";
    for (const turn of turns) {
      if (turn.steps.length) conversation.add(turn);
      else handBack(conversation, turn);
    }
  }
  show(saved.shown === chat.name ? chat : completion);
}

$("composer").onsubmit = event => {
  event.preventDefault();
  send();
};
$("prompt").onkeydown = event => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("composer").requestSubmit();
};
$("stop").onclick = () => running.controller.abort();
$("clear").onclick = clear;
$("settings-toggle").onclick = () => openSettings(!document.body.matches(".settings-open"));
for (const conversation of conversations) {
  $(`${conversation.name}-tab`).onclick = () => {
    openSettings(false);
    show(conversation);
  };
}
document.onpointerover = event => inspect(event.target.closest(".token"));
document.onkeydown = event => { if (event.key === "Escape") inspect(null); };
document.oninput = saveSoon;
document.onvisibilitychange = window.onpagehide = save;  // a phone may discard a hidden tab without a word
onNewKey(() => server.refresh());

const saved = load("page");
if (saved) restore(saved);
server.watch();
