/** The API key, and the form that asks for it. */

import { $, setText } from "./dom.js";
import { load, store } from "./storage.js";

let key = load("key") ?? "";

export const currentKey = () => key;
export const isAskingForKey = () => !$("key-form").hidden;

export function askForKey(wasRefused) {
  const isNew = !isAskingForKey();
  $("key-form").hidden = false;
  $("key-form").classList.toggle("refused", wasRefused);
  setText($("key-message"), wasRefused ? "The server refused that API key. Enter another." : "This server needs an API key.");
  // Someone who is typing a message would go on typing it into the key.
  if (isNew && document.activeElement.matches("body, button, #prompt:placeholder-shown")) $("key").focus();
}

export function stopAskingForKey() {
  if ($("key-form").contains(document.activeElement)) $("prompt").focus();
  $("key-form").hidden = true;
  $("key").value = "";
}

export function onNewKey(tryIt) {
  $("key-form").onsubmit = event => {
    event.preventDefault();
    const given = $("key").value.trim();
    $("key").select();
    if (!/^[!-~]+$/.test(given)) return askForKey(true);  // no server has such a key, and a header may not hold it
    store("key", key = given);
    $("key-form").classList.remove("refused");
    setText($("key-message"), "Checking the key…");
    tryIt();
  };
}
