// Runs the field with a group's name. What was typed stays there until it is saved, or Escape is pressed.

import { $ } from "./dom.js";

export class NameField {
  element = $("#name");
  /** This maps a group's key to its unsaved name, as {name, isRefused}. */
  #typed = new Map();
  #bucket;

  /** `on` has the callbacks save(key, name), which returns a promise of whether that succeeded, and leave(). */
  constructor(on) {
    this.on = on;
    this.element.onblur = () => document.hasFocus() && this.#commit(false);
    this.element.onkeydown = (event) => {
      if (!["Enter", "Escape"].includes(event.key) || event.isComposing) return;
      event.preventDefault();
      if (event.key === "Escape") {
        this.#typed.delete(this.#bucket.key);
        this.#fill();
      }
      this.#commit(true);
      on.leave();
    };
  }

  get isFocused() {
    return document.activeElement === this.element;
  }

  /** Returns the refused names, each as [key, name]. */
  get refused() {
    return [...this.#typed].filter(([, { isRefused }]) => isRefused).map(([key, { name }]) => [key, name]);
  }

  edit() {
    this.element.focus();
    this.element.select();
  }

  forget() {
    this.#typed.clear();
  }

  draw(bucket, isShown, isEnabled) {
    if (this.isFocused && bucket.key !== this.#bucket.key) this.element.blur();
    this.#bucket = bucket;
    Object.assign(this.element, { hidden: !isShown, placeholder: `Name ${bucket.title} (N)`, disabled: !isEnabled });
    this.#fill(this.isFocused);
  }

  #fill(keepText = false) {
    const typed = this.#typed.get(this.#bucket.key);
    if (!keepText) this.element.value = typed?.name ?? this.#bucket.name;
    this.element.setAttribute("aria-invalid", Boolean(typed?.isRefused));
  }

  /** Saves the text if it has changed. With `triesAgain`, it also sends a name that was refused before. */
  async #commit(triesAgain) {
    const { key, name: saved } = this.#bucket;
    const [name, before] = [this.element.value.trim(), this.#typed.get(key)];
    if (name === saved && before?.isRefused) this.#typed.delete(key);
    else if (name !== (before?.name ?? saved) || (triesAgain && before?.isRefused)) {
      const typed = { name, isRefused: false };
      this.#typed.set(key, typed);
      typed.isRefused = !(await this.on.save(key, name));
      if (!typed.isRefused && this.#typed.get(key) === typed) this.#typed.delete(key);
    }
    this.#fill(this.isFocused);
  }
}
