// Holds keys that are typed while the page is busy, and plays them when it is ready for each.
// So they do the same however long a step takes: the letters of a name never act as commands.

import { $ } from "./dom.js";

const NAMED = /^(Enter|Escape|Backspace|Delete|Arrow\w+|Page\w+|Home|End)$/;
const held = [];
let isBusy = () => false;

const isText = (element) => element.matches("input:not([type=range], [type=checkbox])");
const mustWait = () => isBusy() && !$("dialog[open]:not(#working)");
const isShortcut = ({ ctrlKey, altKey, metaKey }) => (ctrlKey && !altKey) || metaKey;

/** Returns whether the page handles the key. Tab and Ctrl+R, for example, are the browser's. */
function isOurs(event) {
  return isShortcut(event) ? /^(a|y|z|enter)$/i.test(event.key) : event.key.length === 1 || NAMED.test(event.key);
}

export function holdKeysWhile(busy) {
  isBusy = busy;
  addEventListener("keydown", (event) => {
    if (!event.isTrusted || event.isComposing || !isOurs(event)) return;
    if (!held.length && (!mustWait() || isText(event.target))) return;
    held.push(event);
    event.preventDefault();
    event.stopPropagation();
  }, true);
}

/** Plays the held keys, until one of them makes the page busy again. */
export function playHeldKeys() {
  while (held.length && !mustWait()) {
    const event = held.shift();
    const { key, ctrlKey, shiftKey, altKey, metaKey } = event;
    const modifierAltGraph = event.getModifierState("AltGraph");
    const options = { key, ctrlKey, shiftKey, altKey, metaKey, modifierAltGraph, bubbles: true, cancelable: true };
    const target = document.activeElement;
    if (target.dispatchEvent(new KeyboardEvent("keydown", options))) imitateDefault(target, event);
  }
}

/** Does what the browser would for a real key. It presses no button, so no question is answered unseen. */
function imitateDefault(target, event) {
  const { key } = event;
  if (key === "Escape") $("dialog[open]:not(#working)")?.close();
  else if (target.type === "range" && key.startsWith("Arrow")) {
    target.stepUp(/Up|Right/.test(key) ? 1 : -1);
    for (const type of ["input", "change"]) target.dispatchEvent(new Event(type));
  } else if (!isText(target)) return;
  else if (isShortcut(event)) key.toLowerCase() === "a" && target.select();
  else if (key.length === 1) document.execCommand("insertText", false, key);
  else if (key === "Backspace") document.execCommand("delete");
}
